# `network` is a Deployment behind a Service. `node` is a DaemonSet with a socket on each node.
# `sharded` is a StatefulSet with a headless Service, whose pods each hold a share of the experts.
# `vllm` is a Deployment of vLLM with the daemon beside it, behind a Service for OpenAI's API.
mode: network
shards: 2 # In `sharded` mode.
replicas: 1 # Of each shard, in that mode.

image:
  repository: expertd
  tag: "" # By default the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  vendor: none # Or nvidia, amd or intel.
  count: 1
  # The device plugin's resource, if it is not the vendor's usual one. Such as
  # nvidia.com/mig-3g.40gb, nvidia.com/gpu.shared or gpu.intel.com/i915.
  resource: ""
  # A DRA ResourceClaim in this namespace, in place of the device plugin's resource. Frontends can
  # name the same claim to share the card.
  claim: ""

model:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted read-only.
  volume: {}
  # The checkpoint's folder in it. For a Hub cache, that is the folder models--ORG--NAME.
  path: ""
  name: ""
  others: [] # More checkpoints in the volume, each a `path` and an optional `name`.
  # Lets `expertctl load` and `unload` name folders of the volume. With no `path`, the daemon then
  # starts without that model. In `node` mode, every pod that runs as `user` may do that.
  loadable: false
  admins: [] # Names in the client certificates that may too. It needs network.tls.clientCertificates.
  # Experts that do not fit the GPUs stay in host memory, and the first GPU caches them. `resources`
  # then needs the memory for all those layers' experts, and the cores that run the misses.
  spill: false
  loadSeconds: 1800 # After this, a pod that is still loading is restarted.

# More arguments of expertd. By default no connection can lock the others out. These examples give
# frontends fixed, smaller shares: see docs/daemon.md.
flags: []
#  - --budget_mib=57344 # Of each GPU, if frontends share it. It needs a model.
#  - --max_lease_mib=4096
#  - --max_total_mib=16384
#  - --max_lease_inline_mib=512
#  - --max_total_inline_mib=2048
#  - --max_request_mib=128
#  - --max_call_tokens=16384
#  - --max_call_scores=2147483648
stopSeconds: 10

# The daemon's. Its sockets are open to this group.
user: 65532
group: 65532
# The node's groups that own the GPU's device files: for AMD and Intel, usually render and video.
supplementalGroups: []

node:
  socketDir: /run/expertd # On the node. Frontends mount it as a hostPath.
  # Who is handed the weights and an expert cache's slots, and so could change them: "off", user or
  # group. Everyone else's calls are served, from the same cache. See docs/daemon.md.
  mapWeights: "off"

network:
  port: 7070
  tls:
    secret: "" # With tls.crt and tls.key.
    clientCertificates: false # Requires one that the secret's ca.crt signed.
  insecure: false # Serves plaintext, if there is no secret.
  maxUnavailable: 1

vllm:
  image: "" # With vLLM and expertd's Python package. `image` gives only its pull settings.
  port: 8000
  engines: 1 # In each pod, on one copy of the experts.
  args: [] # Of `vllm serve`, such as --max-model-len=16384.

networkPolicy:
  enabled: true
  # NetworkPolicy peers. By default, this namespace's pods that have the label expertd/client=true.
  clients:
    - podSelector:
        matchLabels:
          expertd/client: "true"
  # Who may read the metrics. By default, any pod of the cluster.
  monitors:
    - namespaceSelector: {}
  # NetworkPolicy egress rules. The daemon needs none, but an init container that downloads does.
  egress: []

healthPort: 7071
metricsPort: 7072

serviceMonitor: # For Prometheus's operator, whose CRD must be installed.
  enabled: false
  interval: "" # By default Prometheus's.
  labels: {} # Those that your Prometheus selects ServiceMonitors by.

serviceAccount:
  create: false
  name: "" # By default the release's if it is created, else the namespace's default account.
  annotations: {}

env: [] # As in a pod's spec.
# They may mount the volume `models`, writable. One without a securityContext gets the daemon's.
initContainers: []
resources: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
runtimeClassName: ""

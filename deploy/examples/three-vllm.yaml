# Three vLLM servers on one 80 GB card and one copy of Qwen3-30B-A3B's experts.
# NVIDIA's DRA driver must be installed with featureGates.MPSSupport=true. Without that gate, delete
# the claim's `config`, and the servers take turns on the card.
# docs/kubernetes.md explains each choice.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: shared-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
      config:
        - requests: [gpu]
          opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing: {strategy: MPS}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  strategy: {type: Recreate}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels: {app: qwen}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: shared-gpu}
      initContainers:
        - name: expertd
          image: expertd-cuda:0.1.0
          restartPolicy: Always
          args:
            - --model=/models/Qwen3-30B-A3B
            - --devices=cuda:0
            - --budget_mib=57344 # 54 GiB of experts, and 2 for the routers and the workspace.
            - --max_lease_mib=1024
            - --max_total_mib=4096
            - --max_lease_inline_mib=256
            - --max_total_inline_mib=1024
            - --max_request_mib=64
            - --max_call_tokens=8192
            - --max_call_scores=268435456
            - --health_port=7071
            - --metrics_port=7072
          startupProbe:
            grpc: {port: 7071, service: readiness}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            grpc: {port: 7071, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 7071, service: readiness}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            claims: [{name: gpu}]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/expertd}
            - {name: models, mountPath: /models, readOnly: true}
      containers:
        - name: vllm-0
          image: &image vllm-expertd:0.1.0 # vLLM 0.32, with this package installed.
          command: &serve
            - vllm
            - serve
            - /models/Qwen3-30B-A3B
            - --enforce-eager
            - --gpu-memory-utilization=0.08
            - --kv-cache-memory-bytes=2147483648
            - --max-model-len=16384
            - --max-num-batched-tokens=4096
          args: [--port=8000]
          env: &variables
            - {name: EXPERTD_ADDRESS, value: "unix:/run/expertd/expertd.sock"}
            - {name: HOME, value: /tmp}
            - {name: USER, value: vllm} # torch asks for a name, and this user id has none.
          readinessProbe:
            httpGet: {port: 8000, path: /health}
          resources: &share
            requests: {cpu: "2", memory: 8Gi}
            claims: [{name: gpu}]
          securityContext: *confined
          volumeMounts: &mounts
            - {name: socket, mountPath: /run/expertd}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
        - name: vllm-1
          image: *image
          command: *serve
          args: [--port=8001]
          env: *variables
          readinessProbe:
            httpGet: {port: 8001, path: /health}
          resources: *share
          securityContext: *confined
          volumeMounts: *mounts
        - name: vllm-2
          image: *image
          command: *serve
          args: [--port=8002]
          env: *variables
          readinessProbe:
            httpGet: {port: 8002, path: /health}
          resources: *share
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - name: socket
          emptyDir: {}
        - name: scratch
          emptyDir: {}
        - name: models
          persistentVolumeClaim: {claimName: models}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen
spec:
  selector: {app: qwen}
  # Else one replica that restarts would take the other two out of the Service.
  publishNotReadyAddresses: true
  ports:
    - {name: vllm-0, port: 8000}
    - {name: vllm-1, port: 8001}
    - {name: vllm-2, port: 8002}

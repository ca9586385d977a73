# DeepSeek-V3 on two machines with eight GPUs each. Each pod's daemon loads only the experts of that
# machine's ranks, and vLLM's own collectives join the two.
# docs/kubernetes.md explains each choice.
apiVersion: v1
kind: Service
metadata:
  name: deepseek-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true # The pods must find each other before either is ready.
  selector: {app: deepseek}
---
apiVersion: v1
kind: Service
metadata:
  name: deepseek
spec:
  selector: {app: deepseek, apps.kubernetes.io/pod-index: "0"}
  ports:
    - {name: http, port: 8000}
---
# vLLM's ports between the machines ask for no credentials.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deepseek
spec:
  podSelector:
    matchLabels: {app: deepseek}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: deepseek}
    - ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: deepseek
spec:
  serviceName: deepseek-ranks
  replicas: 2
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete} # Both ranks' pods must be replaced together.
  selector:
    matchLabels: {app: deepseek}
  template:
    metadata:
      labels: {app: deepseek}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: vllm-expertd:0.1.0 # vLLM, with this package installed.
          command:
            - expertd-serve
            - /models/DeepSeek-V3
            - --tensor-parallel-size=16
            - --enable-expert-parallel
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=deepseek-0.deepseek-ranks
            - --max-model-len=32768
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOME, value: /tmp}
            - {name: USER, value: vllm} # torch asks for a name, and this user id has none.
          readinessProbe:
            timeoutSeconds: 10
            exec:
              command: # Only the first pod has an endpoint.
                - python3
                - -c
                - >-
                  import os, urllib.request as web;
                  os.environ["NODE_RANK"] != "0" or web.urlopen("http://127.0.0.1:8000/health")
          resources:
            requests: {cpu: "32", memory: 128Gi}
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - {name: scratch, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}

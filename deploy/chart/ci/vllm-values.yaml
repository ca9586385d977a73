mode: vllm
vllm:
  image: vllm-expertd:0.1.0
  args: [--max-model-len=16384]
gpu: {vendor: nvidia}
model:
  volume: {persistentVolumeClaim: {claimName: models}}
  path: Qwen3-30B-A3B
  spill: true
env:
  - name: VLLM_API_KEY
    valueFrom: {secretKeyRef: {name: vllm, key: api-key}}
resources:
  requests: {cpu: "16", memory: 80Gi}

# A slice of a card, a model that an init container copies from a bucket, and Prometheus's operator.
gpu: {vendor: nvidia, resource: nvidia.com/mig-3g.40gb}
network:
  tls: {secret: expertd-tls}
model:
  volume: {emptyDir: {}}
  path: granite
serviceAccount:
  create: true
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/models"}
initContainers:
  - name: download
    image: amazon/aws-cli
    args: [s3, sync, s3://models/granite, /models/granite]
    env: [{name: HOME, value: /models}]
    volumeMounts: [{name: models, mountPath: /models}]
networkPolicy:
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 443}]
podLabels: {team: inference}
serviceMonitor:
  enabled: true
  interval: 15s
  labels: {release: prometheus}

{{- if ne .Values.mode "node" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "expertd.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "expertd.selector" . | nindent 4 }}
  {{- if eq .Values.mode "sharded" }}
  clusterIP: None
  {{- else if eq .Values.mode "network" }}
  # So that a client which reconnects finds the pod that has its lease.
  sessionAffinity: ClientIP
  {{- end }}
  ports:
    {{- if eq .Values.mode "vllm" }}
    - {name: http, port: {{ int .Values.vllm.port }}, targetPort: http}
    {{- else }}
    - {name: grpc, port: {{ int .Values.network.port }}, targetPort: grpc}
    {{- end }}
{{- end }}

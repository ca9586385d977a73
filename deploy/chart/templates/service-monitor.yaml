{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- $metadata := include "expertd.metadata" $ | fromYaml }}
{{- $component := dict "app.kubernetes.io/component" "metrics" }}
# Apart from the clients' Service, which `node` mode lacks.
apiVersion: v1
kind: Service
metadata:
  {{- merge (dict "name" (print $metadata.name "-metrics") "labels" (deepCopy $component)) $metadata | toYaml | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "expertd.selector" $ | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int $.Values.metricsPort }}, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (dict "labels" (deepCopy .labels)) $metadata | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "expertd.selector" $ | nindent 6 }}
      {{- toYaml $component | nindent 6 }}
  endpoints:
    - port: metrics
      {{- with .interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}

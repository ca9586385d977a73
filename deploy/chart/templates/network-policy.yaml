{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "expertd.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "expertd.selector" $ | nindent 6 }}
  # The daemon dials nothing, and a node can always reach its own pods' probes.
  policyTypes: [Ingress, Egress]
  {{- /* A rule without peers would admit everyone. */}}
  {{- $rules := list }}
  {{- if and .clients (ne $.Values.mode "node") }}
    {{- $port := eq $.Values.mode "vllm" | ternary "http" "grpc" }}
    {{- $rules = append $rules (dict "from" .clients "ports" (list (dict "port" $port))) }}
  {{- end }}
  {{- if .monitors }}
    {{- $rules = append $rules (dict "from" .monitors "ports" (list (dict "port" "metrics"))) }}
  {{- end }}
  ingress:
    {{- toYaml $rules | nindent 4 }}
  {{- with .egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata := include "expertd.metadata" . | fromYaml }}
  {{- $own := dict "name" (include "expertd.serviceAccount" .) "annotations" .Values.serviceAccount.annotations }}
  {{- merge $own $metadata | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- end }}

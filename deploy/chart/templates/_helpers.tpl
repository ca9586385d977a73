{{- define "expertd.name" -}}
{{- /* A StatefulSet's pods get a label that is its name and 11 more characters. */ -}}
{{ contains "expertd" .Release.Name | ternary .Release.Name (print .Release.Name "-expertd") | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "expertd.selector" -}}
app.kubernetes.io/name: expertd
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "expertd.metadata" -}}
name: {{ include "expertd.name" . | quote }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "expertd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "expertd.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "expertd.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "expertd.name" .) "") }}
{{- end }}

{{- define "expertd.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- /* Named, so that a missing driver fails the start and does not leave the work to the CPU. */}}
{{- define "expertd.devices" -}}
{{- $v := .Values }}
{{- $devices := list }}
{{- with get (dict "nvidia" "cuda" "amd" "hip" "intel" "xpu") $v.gpu.vendor }}
  {{- $module := . }}
  {{- range until (int $v.gpu.count) }}{{ $devices = append $devices (printf "%s:%d" $module .) }}{{ end }}
{{- else }}
  {{- if $v.gpu.claim }}{{ fail "gpu.claim needs gpu.vendor" }}{{ end }}
  {{- if $v.gpu.resource }}{{ fail "gpu.resource needs gpu.vendor" }}{{ end }}
{{- end }}
{{- if or $v.model.spill (not $devices) }}{{ $devices = append $devices "cpu" }}{{ end }}
{{- print "--devices=" (join "," $devices) }}
{{- end }}

{{- define "expertd.args" -}}
{{- $v := .Values }}
{{- $args := list "--log_format=json" (printf "--stop_seconds=%d" (int $v.stopSeconds)) }}
{{- $args = concat $args (list (printf "--health_port=%d" (int $v.healthPort)) (printf "--metrics_port=%d" (int $v.metricsPort))) }}
{{- $listen := "--listen=unix:/run/expertd/expertd.sock" }}
{{- if ne $v.mode "node" }}
  {{- $listen = printf "%s,[::]:%d" $listen (int $v.network.port) }}
  {{- if $v.network.tls.secret }}
    {{- $args = concat $args (list "--tls_cert=/tls/tls.crt" "--tls_key=/tls/tls.key") }}
    {{- if $v.network.tls.clientCertificates }}{{ $args = append $args "--tls_client_ca=/tls/ca.crt" }}{{ end }}
  {{- else if and $v.network.insecure (not $v.network.tls.clientCertificates) }}
    {{- $args = append $args "--insecure" }}
  {{- else }}
    {{- fail "set network.tls.secret, or network.insecure=true for plaintext without client certificates" }}
  {{- end }}
{{- else }}
  {{- /* YAML reads a bare `off` as false. */}}
  {{- $args = append $args (print "--map_weights=" ($v.node.mapWeights | default "off")) }}
{{- end }}

{{- $args = concat $args (list $listen (include "expertd.devices" .)) }}

{{- if $v.model.volume }}
  {{- $models := $v.model.others }}
  {{- if or $v.model.path (not (or $v.model.loadable $models)) }}{{ $models = prepend $models $v.model }}{{ end }}
  {{- range $models }}
    {{- $args = append $args (print "--model=/models/" .path) }}
    {{- if or .name (gt (len $models) 1) }}{{ $args = append $args (print "--model_name=" (.name | default "")) }}{{ end }}
  {{- end }}
  {{- if $v.model.loadable }}{{ $args = append $args "--model_root=/models" }}{{ end }}
  {{- /* Without a budget, a cache leaves room for a frontend. A claim or a shared resource may bring one. */}}
  {{- $alone := and (ne $v.gpu.vendor "none") (not $v.gpu.claim) (not (hasSuffix ".shared" $v.gpu.resource)) }}
  {{- if and $v.model.spill $alone (not (regexMatch "budget[-_]mib" (join " " $v.flags))) }}
    {{- $args = append $args "--budget_mib=1048576" }}
  {{- end }}
{{- else if $v.model.path }}
  {{- fail "model.path needs model.volume" }}
{{- else if or $v.model.others $v.model.loadable }}
  {{- fail "model.others and model.loadable need model.volume" }}
{{- else if eq $v.mode "sharded" }}
  {{- fail "shards need model.volume" }}
{{- end }}
{{- with $v.model.admins }}
  {{- if not (and $v.model.loadable $v.network.tls.clientCertificates (ne $v.mode "node")) }}
    {{- fail "model.admins needs model.loadable and network.tls.clientCertificates" }}
  {{- end }}
  {{- $args = append $args (print "--model_admins=" (join "," .)) }}
{{- end }}
{{- /* Kubernetes expands $(NAME) in arguments, and turns $$ into $. */}}
{{- concat $args $v.flags | toYaml | replace "$" "$$" }}
{{- if eq $v.mode "sharded" }}
- --shard=$(POD_INDEX)%{{ int $v.shards }}
{{- end }}
{{- end }}

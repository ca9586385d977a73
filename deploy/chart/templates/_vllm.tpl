{{- /*
The container of `vllm` mode. expertd-serve runs the daemon and vLLM in one, since a device plugin
gives a card to a single container. It exits if either fails for good, so it needs no liveness probe.
*/}}
{{- define "expertd.vllmContainer" -}}
{{- $v := .Values }}
{{- if not $v.vllm.image }}{{ fail "vllm mode needs vllm.image" }}{{ end }}
{{- if not (and $v.model.volume $v.model.path) }}{{ fail "vllm mode needs model.volume and model.path" }}{{ end }}
{{- if or $v.model.others $v.model.loadable $v.model.admins }}{{ fail "vllm mode serves one model: leave out model.others, model.loadable and model.admins" }}{{ end }}
{{- if gt (int $v.gpu.count) 1 }}{{ fail "vllm mode uses one GPU" }}{{ end }}
{{- $args := list (print "/models/" $v.model.path) (printf "--port=%d" (int $v.vllm.port)) (printf "--replicas=%d" (int $v.vllm.engines)) }}
{{- $args = append $args (print "--served-model-name=" ($v.model.name | default (base $v.model.path))) }}
{{- $flags := list "--log_format=json" "--listen=unix:/run/expertd/expertd.sock" (include "expertd.devices" .) }}
{{- $flags = concat $flags (list (printf "--stop_seconds=%d" (int $v.stopSeconds)) (printf "--metrics_port=%d" (int $v.metricsPort))) }}
{{- range concat $flags $v.flags }}
  {{- /* The command splits each as a shell would. */}}
  {{- $args = append $args (print "--daemon-flags='" (replace "'" "'\\''" .) "'") }}
{{- end -}}
image: {{ quote $v.vllm.image }}
imagePullPolicy: {{ $v.image.pullPolicy }}
command: [expertd-serve]
args:
  {{- concat $args $v.vllm.args | toYaml | replace "$" "$$" | nindent 2 }}
ports:
  - {name: http, containerPort: {{ int $v.vllm.port }}}
  - {name: metrics, containerPort: {{ int $v.metricsPort }}}
startupProbe:
  httpGet: {port: http, path: /health}
  periodSeconds: 2
  failureThreshold: {{ div $v.model.loadSeconds 2 }}
readinessProbe:
  httpGet: {port: http, path: /health}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- /* Its variables, each of which `env` can replace. torch asks for a user's name, and this id has none. */}}
{{- define "expertd.vllmVariables" -}}
HOME: /tmp
USER: vllm
HF_HUB_OFFLINE: "1"
VLLM_NO_USAGE_STATS: "1"
VLLM_HOST_IP: 127.0.0.1
{{- end }}

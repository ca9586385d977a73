{{- $v := .Values }}
{{- $node := eq $v.mode "node" }}
{{- $sharded := eq $v.mode "sharded" }}
{{- $vllm := eq $v.mode "vllm" }}
{{- $linger := and $sharded (gt (int $v.replicas) 1) | ternary 45 0 }}
{{- $tls := and (not $node) (not $vllm) $v.network.tls.secret }}
{{- $resources := deepCopy $v.resources }}
{{- if and (ne $v.gpu.vendor "none") (not $v.gpu.claim) }}
  {{- $name := $v.gpu.resource | default (get (dict "nvidia" "nvidia.com/gpu" "amd" "amd.com/gpu" "intel" "gpu.intel.com/xe") $v.gpu.vendor) }}
  {{- $resources = merge $resources (dict "limits" (dict $name $v.gpu.count)) }}
{{- else if $v.gpu.claim }}
  {{- if $v.gpu.resource }}{{ fail "set gpu.claim or gpu.resource, not both" }}{{ end }}
  {{- $resources = merge $resources (dict "claims" (list (dict "name" "gpu"))) }}
{{- end }}
{{- $env := list }}
{{- if $sharded }}
  {{- $index := dict "fieldRef" (dict "fieldPath" "metadata.labels['apps.kubernetes.io/pod-index']") }}
  {{- $env = append $env (dict "name" "POD_INDEX" "valueFrom" $index) }}
{{- else if $vllm }}
  {{- $defaults := include "expertd.vllmVariables" . | fromYaml }}
  {{- range $v.env }}{{ $defaults = omit $defaults .name }}{{ end }}
  {{- range $name, $value := $defaults }}{{ $env = append $env (dict "name" $name "value" $value) }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: {{ get (dict "network" "Deployment" "vllm" "Deployment" "node" "DaemonSet" "sharded" "StatefulSet") $v.mode }}
metadata:
  {{- include "expertd.metadata" . | nindent 2 }}
spec:
  {{- if $sharded }}
  # One set for all the replicas, so that an update never takes two of a shard's at once.
  replicas: {{ mul $v.shards $v.replicas }}
  serviceName: {{ include "expertd.name" . | quote }}
  podManagementPolicy: Parallel
  # Clients find a new pod through DNS, which they must have done before the next one goes.
  minReadySeconds: 45
  {{- else if not $node }}
  replicas: {{ int $v.replicas }}
  progressDeadlineSeconds: {{ add $v.model.loadSeconds 600 }}
  {{- if ne $v.gpu.vendor "none" }}
  # A new pod may need the old one's card.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "expertd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "expertd.selector" . | fromYaml) $v.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (deepCopy $v.podAnnotations) (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString (int $v.metricsPort))) | toYaml | nindent 8 }}
    spec:
      {{- with include "expertd.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # A Service named expertd would set variables that begin with EXPERTD_.
      enableServiceLinks: false
      # By then a daemon that is stuck has ended itself. vLLM gets 30 seconds before it.
      terminationGracePeriodSeconds: {{ add $linger (mul 2 $v.stopSeconds) 10 ($vllm | ternary 30 0) }}
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int $v.user }}
        runAsGroup: {{ int $v.group }}
        {{- with $v.supplementalGroups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- if or $node $v.initContainers }}
      initContainers:
        {{- if $node }}
        # The kubelet makes a hostPath for root, and fsGroup does not apply to one.
        - name: socket-dir
          {{- include "expertd.image" . | nindent 10 }}
          command: [chown, "{{ int $v.user }}:{{ int $v.group }}", /run/expertd]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/expertd}
        {{- end }}
        {{- range $v.initContainers }}
        {{- $confined := include "expertd.confined" $ | fromYaml }}
        - {{ set (deepCopy .) "securityContext" (.securityContext | default $confined) | toJson }}
        {{- end }}
      {{- end }}
      containers:
        - name: expertd
          {{- if $vllm }}
          {{- include "expertd.vllmContainer" . | nindent 10 }}
          {{- else }}
          {{- include "expertd.image" . | nindent 10 }}
          args:
            {{- include "expertd.args" . | nindent 12 }}
          {{- if $linger }}
          # Older controllers ignore minReadySeconds under Parallel, so a pod that goes also serves
          # on for that long.
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ $linger }}"]}
          {{- end }}
          ports:
            {{- if not $node }}
            - {name: grpc, containerPort: {{ int $v.network.port }}}
            {{- end }}
            - {name: health, containerPort: {{ int $v.healthPort }}}
            - {name: metrics, containerPort: {{ int $v.metricsPort }}}
          startupProbe:
            grpc: {port: {{ int $v.healthPort }}, service: readiness}
            periodSeconds: 2
            failureThreshold: {{ div $v.model.loadSeconds 2 }}
          livenessProbe:
            grpc: {port: {{ int $v.healthPort }}, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: {{ int $v.healthPort }}, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- end }}
          {{- with concat $env $v.env }}
          env: {{ toJson . }}
          {{- end }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            {{- include "expertd.confined" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: socket, mountPath: /run/expertd}
            {{- if $v.model.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $vllm }}
            - {name: scratch, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
      volumes:
        - name: socket
          {{- if $node }}
          hostPath: {path: {{ quote $v.node.socketDir }}, type: DirectoryOrCreate}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $v.model.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if $tls }}
        - name: tls
          secret: {secretName: {{ quote $v.network.tls.secret }}}
        {{- end }}
        {{- if $vllm }}
        - {name: scratch, emptyDir: {}}
        # A pod's own has only 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- end }}
      {{- with $v.gpu.claim }}
      resourceClaims:
        - {name: gpu, resourceClaimName: {{ quote . }}}
      {{- end }}
      {{- with $v.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
      {{- with get $v $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}

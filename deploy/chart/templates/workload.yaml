{{- $v := .Values }}
{{- $node := eq $v.mode "node" }}
{{- $sharded := eq $v.mode "sharded" }}
{{- $linger := and $sharded (gt (int $v.replicas) 1) | ternary 45 0 }}
{{- $tls := and (not $node) $v.network.tls.secret }}
{{- $resources := deepCopy $v.resources }}
{{- if and (ne $v.gpu.vendor "none") (not $v.gpu.claim) }}
  {{- $name := get (dict "nvidia" "nvidia.com/gpu" "amd" "amd.com/gpu" "intel" "gpu.intel.com/xe") $v.gpu.vendor }}
  {{- $resources = merge $resources (dict "limits" (dict $name $v.gpu.count)) }}
{{- else if $v.gpu.claim }}
  {{- $resources = merge $resources (dict "claims" (list (dict "name" "gpu"))) }}
{{- end }}
apiVersion: apps/v1
kind: {{ get (dict "network" "Deployment" "node" "DaemonSet" "sharded" "StatefulSet") $v.mode }}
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
        {{- include "expertd.selector" . | nindent 8 }}
      annotations:
        {{- merge (deepCopy $v.podAnnotations) (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString (int $v.metricsPort))) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service named expertd would set variables that begin with EXPERTD_.
      enableServiceLinks: false
      # By then a daemon that is stuck has ended itself.
      terminationGracePeriodSeconds: {{ add $linger (mul 2 $v.stopSeconds) 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int $v.user }}
        runAsGroup: {{ int $v.group }}
        {{- with $v.supplementalGroups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- if $node }}
      initContainers:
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
      containers:
        - name: expertd
          {{- include "expertd.image" . | nindent 10 }}
          args:
            {{- include "expertd.args" . | nindent 12 }}
          {{- if $sharded }}
          env:
            - name: POD_INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
          {{- end }}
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
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: socket, mountPath: /run/expertd}
            {{- if $v.model.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: tls, mountPath: /tls, readOnly: true}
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

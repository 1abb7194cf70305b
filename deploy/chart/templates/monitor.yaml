{{- if include "hookwatch.hasMonitor" . }}
{{- $name := include "hookwatch.name" . }}
{{- $monitor := .Values.monitor }}
{{- $labels := include "hookwatch.labels" . | replace "name: hookwatch" "name: hookwatch-monitor" }}
{{- if not $monitor.existingClaim }}
# The monitor keeps its incidents here. It has no data in the chart, so that an upgrade leaves them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-monitor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | nindent 4 }}
---
{{- if .Values.rbac.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-monitor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-monitor], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-monitor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-monitor}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-monitor, namespace: {{ .Release.Namespace }}}
---
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-monitor
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  {{- if $monitor.existingClaim }}
  strategy: {type: Recreate}
  {{- else }}
  # The old pod stays until the new one runs, in case a broken webhook refuses that.
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $labels) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}-monitor
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $monitor $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- /* OpenShift chooses the user, except in the namespaces where it applies no SCC. */}}
        {{- $withNoScc := list "default" "kube-system" "kube-public" "openshift" "openshift-infra" "openshift-node" }}
        {{- if or (not (include "hookwatch.isOnOpenShift" .)) (has .Release.Namespace $withNoScc) }}
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        {{- end }}
      containers:
        - name: hookwatch
          image: {{ include "hookwatch.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ concat (list "monitor" (printf "--interval=%v" (dig "interval" "30s" $monitor))) (ternary (list) (list "--read-logs") (empty .Values.rbac.logNamespaces)) (dig "extraArgs" list $monitor) | toJson }}
          env:
            - {name: HOOKWATCH_NODE, value: monitor}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: HOOKWATCH_LISTEN
              value: "$(POD_IP):{{ include "hookwatch.port" . }}"
            {{- if not $monitor.existingClaim }}
            - {name: HOOKWATCH_STATE_CONFIGMAP, value: {{ .Release.Namespace }}/{{ $name }}-monitor}
            {{- end }}
            {{- with $monitor.apiServer }}
            - {name: HOOKWATCH_API_SERVER, value: {{ quote . }}}
            {{- end }}
            {{- if include "hookwatch.hasReader" . }}
            - {name: HOOKWATCH_READER_KEY, value: /etc/hookwatch/reader/key}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ include "hookwatch.port" . }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- $monitor.resources | default .Values.resources | toYaml | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hookwatch}
            - {name: socket, mountPath: /run/hookwatch}
            {{- if include "hookwatch.hasReader" . }}
            - {name: reader, mountPath: /etc/hookwatch/reader, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          {{- if $monitor.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote $monitor.existingClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: socket, emptyDir: {}}
        {{- if include "hookwatch.hasReader" . }}
        - {name: reader, secret: {secretName: {{ $name }}-reader, optional: true}}
        {{- end }}
{{- end }}

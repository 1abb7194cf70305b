{{- if include "hookwatch.hasAgents" . }}
{{- $tunnel := .Values.tunnelAgents | default dict }}
{{- range $onWorkers := ternary (list false true) (list false) ($tunnel.enabled | default false) }}
{{- /* The workers' pods have another name, so that nothing takes them for the masters' agents. */}}
{{- $labels := include "hookwatch.labels" $ }}
{{- $arguments := prepend $.Values.extraArgs "run" }}
{{- if $.Values.rbac.logNamespaces }}
{{- $arguments = append $arguments "--read-logs" }}
{{- end }}
{{- $capabilities := include "hookwatch.capabilities" $ | fromJsonArray }}
{{- if $onWorkers }}
{{- $labels = replace "name: hookwatch" "name: hookwatch-tunnel" $labels }}
{{- $arguments = append $arguments "--process=proxy-agent" }}
{{- $capabilities = append $capabilities "SYS_ADMIN" | uniq }}
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "hookwatch.name" $ }}{{ if $onWorkers }}-tunnel{{ end }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $labels) ($.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- $annotations := merge (dict) ($.Values.podAnnotations | default dict) }}
      {{- /* From 1.30 on, the container's appArmorProfile says this. */}}
      {{- if semverCompare "<1.30-0" $.Capabilities.KubeVersion.Version }}
      {{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/hookwatch" "unconfined" }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "hookwatch.name" $ }}
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      hostNetwork: true
      hostPID: true
      # Names must resolve as they do for the apiserver.
      dnsPolicy: Default
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- if $onWorkers }}
              - matchExpressions:
                  {{- range $.Values.roles }}
                  - {key: {{ . }}, operator: DoesNotExist}
                  {{- end }}
              {{- else }}
              {{- range $.Values.roles }}
              - matchExpressions: [{key: {{ . }}, operator: Exists}]
              {{- end }}
              {{- end }}
      tolerations:
        {{- range $.Values.roles }}
        - {key: {{ . }}, operator: Exists}
        {{- end }}
        {{- with $.Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: hookwatch
          image: {{ include "hookwatch.image" $ }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ toJson $arguments }}
          env:
            - name: HOOKWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: HOOKWATCH_LISTEN
              value: "$(HOST_IP):{{ include "hookwatch.port" $ }}"
            {{- if not $onWorkers }}
            - name: HOOKWATCH_API_SERVER
              value: {{ $.Values.apiServer | quote }}
            {{- end }}
            {{- if not (or $onWorkers $.Values.privileged (has "SYS_ADMIN" $.Values.capabilities)) }}
            - name: HOOKWATCH_DROP_SYS_ADMIN
              value: "true"
            {{- end }}
            {{- if include "hookwatch.hasReader" $ }}
            - name: HOOKWATCH_READER_KEY
              value: /etc/hookwatch/reader/key
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ include "hookwatch.port" $ }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $.Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $.Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: {{ toJson $capabilities }}
            # The runtimes' default profiles forbid reading other processes in /proc, and some forbid bpf().
            seccompProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            {{- if semverCompare ">=1.30-0" $.Capabilities.KubeVersion.Version }}
            appArmorProfile: {type: Unconfined}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hookwatch}
            - {name: socket, mountPath: /run/hookwatch}
            - {name: cgroup, mountPath: /host/sys/fs/cgroup, readOnly: true}
            {{- if include "hookwatch.hasReader" $ }}
            - {name: reader, mountPath: /etc/hookwatch/reader, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          hostPath: {path: /var/lib/hookwatch, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/hookwatch, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- if include "hookwatch.hasReader" $ }}
        - name: reader
          secret: {secretName: {{ include "hookwatch.name" $ }}-reader, optional: true}
        {{- end }}
{{- end }}
{{- end }}

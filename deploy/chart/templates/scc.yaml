{{- if and (include "hookwatch.isOnOpenShift" .) (include "hookwatch.hasAgents" .) }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ include "hookwatch.name" . }}
  labels: {{- include "hookwatch.labels" . | nindent 4 }}
allowHostNetwork: true
allowHostPorts: true
allowHostPID: true
allowHostIPC: false
allowHostDirVolumePlugin: true
allowPrivilegedContainer: {{ .Values.privileged }}
allowPrivilegeEscalation: {{ .Values.privileged }}
{{- $ofTunnelAgents := ternary (list "SYS_ADMIN") list (dig "enabled" false (.Values.tunnelAgents | default dict)) }}
allowedCapabilities: {{ concat (include "hookwatch.capabilities" . | fromJsonArray) $ofTunnelAgents | uniq | toJson }}
seccompProfiles: [unconfined]
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
volumes: [hostPath, projected, secret]
users:
  - system:serviceaccount:{{ .Release.Namespace }}:{{ include "hookwatch.name" . }}
{{- end }}

{{- $monitor := .Values.monitor | default dict }}
{{- $accounts := dict "" (include "hookwatch.hasAgents" .) "-monitor" (include "hookwatch.hasMonitor" .) }}
{{- range $suffix, $isWanted := $accounts }}
{{- if $isWanted }}
{{- $name := print (include "hookwatch.name" $) $suffix }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "hookwatch.labels" $ | nindent 4 }}
{{- if $.Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "hookwatch.labels" $ | nindent 4 }}
rules:
  {{- include "hookwatch.rules" $ | nindent 2 }}
  {{- if $suffix }}
  # The apiservers' counts of calls.
  - {nonResourceURLs: [/metrics], verbs: [get]}
  {{- if dig "podProxy" true $monitor }}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  {{- end }}
  {{- if dig "portForward" false $monitor }}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "hookwatch.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- range $namespace := $.Values.rbac.logNamespaces | default list | uniq }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-logs
  namespace: {{ quote $namespace }}
  labels: {{- include "hookwatch.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-logs
  namespace: {{ quote $namespace }}
  labels: {{- include "hookwatch.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-logs}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "hookwatch.name" -}}
{{- ternary .Release.Name (printf "%s-hookwatch" .Release.Name) (contains "hookwatch" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "hookwatch.labels" -}}
app.kubernetes.io/name: hookwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- /* An upgrade with --reuse-values lacks the newer values, so each has its default where it is used too. */ -}}
{{- define "hookwatch.hasAgents" -}}
{{- if dig "enabled" true (.Values.agents | default dict) }}true{{ end -}}
{{- end -}}

{{- define "hookwatch.hasMonitor" -}}
{{- if dig "enabled" false (.Values.monitor | default dict) }}true{{ end -}}
{{- end -}}

{{- define "hookwatch.hasReader" -}}
{{- if dig "enabled" true (.Values.reader | default dict) }}true{{ end -}}
{{- end -}}

{{- define "hookwatch.isOnOpenShift" -}}
{{- if or .Values.openshift.enabled (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}true{{ end -}}
{{- end -}}

{{- /* Up to OpenShift 4.15, which is Kubernetes 1.28, the bare-metal operator has port 9447 on a master. */ -}}
{{- define "hookwatch.port" -}}
{{- if .Values.port -}}
{{ .Values.port }}
{{- else if and (include "hookwatch.isOnOpenShift" .) (semverCompare "<1.29-0" .Capabilities.KubeVersion.Version) -}}
9747
{{- else -}}
9447
{{- end -}}
{{- end -}}

{{- /*
The agent gives up SYS_ADMIN where its kernel does not need it. SYS_RESOURCE is asked for only if a node runs Linux 5.10,
since a runtime that lacks it, as a nested one may, would not start the pod at all.
*/ -}}
{{- define "hookwatch.capabilities" -}}
{{- $granted := .Values.capabilities -}}
{{- if dig "oldKernels" true (.Values.agents | default dict) -}}
{{- $granted = append $granted "SYS_ADMIN" -}}
{{- range (lookup "v1" "Node" "" "").items -}}
{{- if hasPrefix "5.10." (dig "status" "nodeInfo" "kernelVersion" "" .) -}}
{{- $granted = append $granted "SYS_RESOURCE" -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $granted | uniq | toJson -}}
{{- end -}}

{{- define "hookwatch.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end -}}

{{- /* What agents and monitors alike read of the cluster. */ -}}
{{- define "hookwatch.rules" -}}
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations], verbs: [list, watch]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
- {apiGroups: [networking.k8s.io], resources: [servicecidrs, networkpolicies], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
{{- if dig "pods" true .Values.rbac }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- if dig "deployments" true .Values.rbac }}
- {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets, controllerrevisions], verbs: [list]}
{{- end }}
{{- if dig "events" true .Values.rbac }}
- {apiGroups: [""], resources: [events, nodes], verbs: [list]}
- {apiGroups: [cert-manager.io], resources: [certificates], verbs: [list]}
{{- end }}
# To see whether a webhook's selectors catch a leader's lock.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
{{- if .Values.rbac.legacyLocks }}
- {apiGroups: [""], resources: [configmaps, endpoints], verbs: [list]}
{{- end }}
{{- end -}}

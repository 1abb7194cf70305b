{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hookwatch.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | fromYaml | merge (dict) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}}
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [hookwatch, hookwatch-monitor]}]
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], regex: hookwatch-monitor, targetLabel: instance, replacement: monitor}
        {{- with .Values.podMonitor.cluster }}
        - {targetLabel: cluster, replacement: {{ quote . }}}
        {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "hookwatch.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | fromYaml | merge (dict) .Values.prometheusRule.labels | toYaml | nindent 4 }}
{{- $settings := .Values.prometheusRule }}
{{- $changes := $settings.alerts | default dict }}
{{- $shares := dict "hookwatch:failing_calls" (dig "rejectedShare" 0.1 $settings) "HookwatchDenyingWithErrors" (dig "deniedShare" 0.1 $settings) }}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- $group := first $file.groups }}
{{- $rules := list }}
{{- range $rule := $group.rules }}
  {{- $name := $rule.alert | default $rule.record }}
  {{- $own := get $changes $name | default dict }}
  {{- $changes = omit $changes $name }}
  {{- if hasKey $shares $name }}
    {{- $_ := set $rule "expr" (replace ">= 0.1" (printf ">= %v" (get $shares $name)) $rule.expr) }}
  {{- end }}
  {{- if $settings.singleReplica }}
    {{- $_ := set $rule "expr" (replace `{cause!="single_replica"}` "" $rule.expr) }}
  {{- end }}
  {{- with $own.for }}{{ $_ := set $rule "for" . }}{{ end }}
  {{- with $own.severity }}{{ $_ := set $rule.labels "severity" . }}{{ end }}
  {{- if and $rule.alert $settings.runbookBase }}
    {{- $page := ternary (printf "causes.md#%s" $rule.annotations.cause) "metrics.md#alerts" (hasKey $rule.annotations "cause") }}
    {{- $_ := set $rule.annotations "runbook_url" (printf "%s/%s" $settings.runbookBase $page) }}
  {{- end }}
  {{- if dig "enabled" true $own }}{{ $rules = append $rules $rule }}{{ end }}
{{- end }}
{{- with $changes }}{{ fail (printf "prometheusRule.alerts: there is no alert named %s" (keys . | join " or ")) }}{{ end }}
{{- $_ := set $group "rules" $rules }}
spec: {{- toYaml $file | nindent 2 }}
{{- end }}
{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "hookwatch.name" . }}-dashboard
  namespace: {{ $dashboard.namespace | default .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | fromYaml | merge (dict) (dig "labels" (dict "grafana_dashboard" "1") $dashboard) | toYaml | nindent 4 }}
data:
  hookwatch.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}

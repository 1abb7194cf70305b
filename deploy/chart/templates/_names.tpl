{{- define "hookwatch.name" -}}
{{- ternary .Release.Name (printf "%s-hookwatch" .Release.Name) (contains "hookwatch" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "hookwatch.labels" -}}
app.kubernetes.io/name: hookwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

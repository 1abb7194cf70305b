{{- if and (include "hookwatch.hasReader" .) (dig "createSecret" true (.Values.reader | default dict)) }}
{{- $name := printf "%s-reader" (include "hookwatch.name" .) }}
# Whoever may get this Secret sees verdicts with `status --cluster`, and events with `incidents --cluster`.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hookwatch.labels" . | nindent 4 }}
data:
  key: {{ dig "data" "key" (randAlphaNum 43 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) | quote }}
{{- end }}

{{- define "roofwatch.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
{{- end }}

{{- define "roofwatch.joinSecret" -}}
{{ .Values.daemon.joinTokenSecret | default (printf "%s-join" .Release.Name) }}
{{- end }}

{{/* Takes the root context and the component. */}}
{{- define "roofwatch.labels" -}}
app.kubernetes.io/name: roofwatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

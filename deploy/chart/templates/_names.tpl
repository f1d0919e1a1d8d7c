{{- define "yard.selector" -}}
app.kubernetes.io/name: marshalyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "yard.labels" -}}
{{ include "yard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The labels of the set-up Job's pod, which the Service must not select. */}}
{{- define "yard.setupLabels" -}}
app.kubernetes.io/name: marshalyard-setup
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of the server's own objects. */}}
{{- define "yard.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "yard.labels" . | nindent 2 }}
{{- end }}

{{/* The address at which pods reach the API. */}}
{{- define "yard.address" -}}
{{ if .Values.tls.secretName }}https://{{ end }}{{ .Release.Name }}.{{ .Release.Namespace }}.svc:{{ .Values.service.grpcPort }}
{{- end }}

{{- define "yard.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default .Release.Name }}
{{- end }}

{{- define "yard.tokenSecret" -}}
{{ .Values.adminToken.secretName | default (printf "%s-admin" .Release.Name) }}
{{- end }}

{{- define "yard.taskNamespace" -}}
{{ .Values.tasks.namespace | default (printf "%s-tasks" .Release.Name) }}
{{- end }}

{{/* All namespaces in which tasks run, as a JSON list. */}}
{{- define "yard.taskNamespaces" -}}
{{- $all := prepend .Values.tasks.otherNamespaces (include "yard.taskNamespace" .) | uniq }}
{{- if has .Release.Namespace $all }}
{{- fail (printf "tasks cannot run in %s, where the server's own Secrets are: change tasks.namespace or tasks.otherNamespaces" .Release.Namespace) }}
{{- end }}
{{- toJson $all }}
{{- end }}

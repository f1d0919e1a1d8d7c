{{- /* What an uninstall leaves, since it could not be made again. */}}
{{- if not .Values.adminToken.secretName }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "yard.tokenSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "yard.tokenSecret" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {helm.sh/resource-policy: keep}
data:
  token: {{ dig "data" "token" (printf "yard_%s" (randAlphaNum 48) | b64enc) $earlier }}
{{- end }}
{{- if or (not .Values.database.secretName) .Values.database.copyFromSqlite }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ .Values.database.size | quote }}}}
  {{- with .Values.database.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- if .Values.tasks.createNamespace }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "yard.taskNamespace" . | quote }}
  labels:
    {{- range $mode, $level := .Values.tasks.podSecurity }}
    {{- if $level }}
    pod-security.kubernetes.io/{{ $mode }}: {{ $level }}
    {{- end }}
    {{- end }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}

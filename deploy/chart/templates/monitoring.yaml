{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "yard.metadata" . | fromYaml }}
{{- $_ := merge $metadata.labels $monitoring.labels }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "yard.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: telemetry
{{- end }}
{{- if $monitoring.alerts }}
{{- if not $monitoring.podMonitor }}
{{- fail "monitoring.alerts needs monitoring.podMonitor, because the rules select the job that the PodMonitor creates" }}
{{- end }}
{{- /* The operator names a PodMonitor's job NAMESPACE/NAME. */}}
{{- $job := printf "job=\"%s/%s\"" .Release.Namespace .Release.Name }}
{{- $rules := .Files.Get "monitoring/alerts.yaml" | replace "job=\"marshalyard\"" $job | fromYaml }}
{{- range $rule := (first $rules.groups).rules }}
{{- $page := trimPrefix "docs" $rule.annotations.runbook_url }}
{{- $_ := set $rule.annotations "runbook_url" (print (trimSuffix "/" $monitoring.docsUrl) $page) }}
{{- /* Alertmanager routes by this label, which most of the rules' expressions drop. */}}
{{- $_ := set $rule.labels "namespace" $.Release.Namespace }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict "grafana_dashboard" "1") $metadata.labels | toYaml | nindent 4 }}
data:
  marshalyard.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}

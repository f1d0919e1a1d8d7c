{{- $taskNamespaces := include "yard.taskNamespaces" . | fromJsonArray }}
{{- $taskPods := dict "matchExpressions" (list (dict "key" "marshalyard.io/installation" "operator" "Exists")) }}
{{- $servers := dict
  "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
  "podSelector" (dict "matchLabels" (include "yard.selector" . | fromYaml)) }}
{{- if .Values.networkPolicies }}
{{- $policy := default dict .Values.serverNetworkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
spec:
  podSelector: {{ toJson $servers.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}, {port: gateway}]
      {{- with $policy.clients }}
      from: {{ toJson . }}
    # Tasks report their progress to the API, and the set-up Job calls the API too.
    - ports: [{port: grpc}]
      from:
        - namespaceSelector:
            matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $taskNamespaces }}}]
        - podSelector:
            matchLabels:
              {{- include "yard.setupLabels" $ | nindent 14 }}
      {{- end }}
    # The metrics need no token, so users' tasks must not read them.
    - from:
        {{- range $policy.scrapers }}
        - {{ toJson . }}
        {{- else }}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson $taskNamespaces }}}
        {{- end }}
      {{- if $policy.clients }}
      ports: [{port: telemetry}]
      {{- end }}
{{- range $namespace := $taskNamespaces }}
---
# The server adds a policy for each job with several replicas, and for each exposed port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ printf "marshalyard.%s.%s" $.Release.Namespace $.Release.Name | quote }}
  namespace: {{ quote $namespace }}
spec:
  podSelector: {{ toJson $taskPods }}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ toJson $servers }}]
{{- end }}
{{- end }}
{{- with .Values.tasks.egress }}
{{- if .restricted }}
{{- range $namespace := $taskNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ printf "marshalyard.%s.%s.egress" $.Release.Namespace $.Release.Name | quote }}
  namespace: {{ quote $namespace }}
spec:
  podSelector: {{ toJson $taskPods }}
  policyTypes: [Egress]
  egress:
    # This rule names no destination, because a DNS cache on the node has an address that no selector matches.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: [{{ toJson $servers }}]
      ports: [{port: 50051}]
    # The ingress policies narrow this rule to the replicas of one job.
    - to: [{podSelector: {{ toJson $taskPods }}}]
    {{- range $.Values.tasks.egress.allow }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

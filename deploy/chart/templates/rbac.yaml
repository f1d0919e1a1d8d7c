{{- $name := printf "marshalyard:%s:%s" .Release.Namespace .Release.Name | quote }}
{{- $subjects := dict "kind" "ServiceAccount" "name" (include "yard.serviceAccount" .) "namespace" .Release.Namespace | list | toJson }}
{{- $config := include "yard.config" . | fromYaml }}
{{- if dig "serviceAccount" "create" true .Values.AsMap }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "yard.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "yard.labels" . | nindent 4 }}
  annotations: {{ toJson (default dict (.Values.serviceAccount).annotations) }}
{{- end }}
{{- if dig "rbac" "create" true .Values.AsMap }}
{{- if dig "rbac" "clusterWide" true .Values.AsMap }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- if ne (dig "scheduler" "node_fit" true $config | toString) "false" }}
  # For what other people's pods take of each node, and to find the DCGM exporter's pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  {{- if kindIs "map" (get (default dict $config.identity) "service_accounts") }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
subjects: {{ $subjects }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
{{- end }}
{{- range $namespace := include "yard.taskNamespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/log, persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  # For the CPU and the memory that tasks use.
  - {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
  # To give pods the requests and limits that the namespace demands.
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  # The namespace owns the pods. A Role grants this for its own namespace only.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  {{- if eq $namespace (include "yard.taskNamespace" $) }}
  # Personal secrets are kept here.
  - {apiGroups: [""], resources: [secrets], verbs: [get, patch]}
  {{- end }}
  {{- if $.Values.networkPolicies }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}}
subjects: {{ $subjects }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
{{- end }}
{{- end }}

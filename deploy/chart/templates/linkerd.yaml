{{- $config := include "yard.config" . | fromYaml }}
{{- if eq (dig "mesh" "header" "" (default dict $config.identity)) "l5d-client-id" }}
# Linkerd passes a connection on untouched when it cannot detect the protocol in time, and with it an l5d-client-id
# header that the caller wrote. A Server that names the protocol turns the detection off.
apiVersion: policy.linkerd.io/v1beta1
kind: Server
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "yard.selector" . | nindent 6 }}
  port: grpc
  proxyProtocol: gRPC
---
# Linkerd refuses all traffic to a Server that nothing authorizes. Callers outside the mesh still need a token.
apiVersion: policy.linkerd.io/v1beta1
kind: ServerAuthorization
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
spec:
  server:
    name: {{ .Release.Name | quote }}
  client:
    unauthenticated: true
    networks: [{cidr: 0.0.0.0/0}, {cidr: "::/0"}]
{{- end }}

{{- $plain := empty .Values.tls.secretName }}
apiVersion: v1
kind: Service
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  {{- if ne $.Values.service.type "LoadBalancer" }}
  {{- fail "service.loadBalancerSourceRanges needs the service.type LoadBalancer" }}
  {{- end }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "yard.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: {{ ternary "grpc" "https" $plain }}}
    - {name: gateway, port: {{ .Values.service.gatewayPort }}, targetPort: gateway, appProtocol: {{ ternary "http" "https" $plain }}}
{{- range $port := list "grpc" "gateway" }}
{{- $way := get $.Values.ingress $port }}
{{- $host := $way.host | default (and $way.domain (printf "*.%s" (trimPrefix "*." (toString $way.domain)))) }}
{{- if $host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ printf "%s-%s" $.Release.Name $port | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations: {{ toJson $way.annotations }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $way.tlsSecretName }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $.Release.Name | quote }}, port: {name: {{ $port }}}}}}
{{- end }}
{{- end }}
{{- with .Values.ingress.grpc }}
{{- if .host }}
---
# The dashboard's WebSockets need HTTP/1.1, so their paths must not have the annotations that ask for gRPC.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ printf "%s-websockets" $.Release.Name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations: {{ toJson (.websocketAnnotations | default dict) }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /stream, pathType: Prefix, backend: {service: {name: {{ $.Release.Name | quote }}, port: {name: grpc}}}}
{{- end }}
{{- end }}

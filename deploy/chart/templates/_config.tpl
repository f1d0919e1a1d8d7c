{{/* The server's configuration: what follows from other values, then `config`, then what the pod depends on. */}}
{{- define "yard.config" -}}
{{- $usual := dict
  "tasks" (dict "report_address" (include "yard.address" .))
  "gateway" (dict "public_port" .Values.service.gatewayPort) }}
{{- $given := deepCopy (default dict .Values.config) }}
{{- if and (default dict $given.gateway).https (empty .Values.tls.secretName) }}
{{- /* Then a proxy ends TLS, on a port that is not the Service's. */}}
{{- $_ := set $usual "gateway" (dict "public_port" 443) }}
{{- end }}
{{- with .Values.ingress.gateway }}
{{- if .domain }}
{{- $https := not (empty .tlsSecretName) }}
{{- if and $.Values.tls.secretName (not $https) }}
{{- fail "with tls.secretName links are https, so ingress.gateway needs a tlsSecretName" }}
{{- end }}
{{- $_ := set $usual "gateway" (dict "apps_domain" .domain "https" $https "public_port" (ternary 443 80 $https)) }}
{{- end }}
{{- end }}
{{- with .Values.ingress.grpc }}
{{- if .host }}
{{- $scheme := ternary "http" "https" (empty .tlsSecretName) }}
{{- $_ := set $usual "notifications" (dict "dashboard_url" (printf "%s://%s" $scheme .host)) }}
{{- end }}
{{- end }}
{{- $any := ternary "[::]" "0.0.0.0" .Values.service.ipv6 }}
{{- $fixed := dict
  "listen" (printf "%s:50051" $any)
  "launcher" "kubernetes"
  "data_dir" "/var/lib/marshalyard"
  "admin_token_file" "/etc/marshalyard/admin/token"
  "kubernetes" (dict "namespace" (include "yard.taskNamespace" .) "network_policies" .Values.networkPolicies)
  "gateway" (dict "listen" (printf "%s:8080" $any))
  "telemetry" (dict "listen" (printf "%s:9090" $any)) }}
{{- if .Values.tls.secretName }}
{{- $tls := dict "cert_file" "/etc/marshalyard/tls/tls.crt" "key_file" "/etc/marshalyard/tls/tls.key" }}
{{- if .Values.tls.clientCertificates }}
{{- $_ := set $tls "client_ca_file" "/etc/marshalyard/tls/ca.crt" }}
{{- end }}
{{- $_ := set $fixed "tls" $tls }}
{{- else if .Values.tls.clientCertificates }}
{{- fail "tls.clientCertificates needs tls.secretName" }}
{{- end }}
{{- if not (dig "rbac" "clusterWide" true .Values.AsMap) }}
{{- $_ := set $fixed.kubernetes "watch_nodes" false }}
{{- $_ = set $fixed "scheduler" (dict "node_fit" false) }}
{{- /* Checking a service account's token takes a TokenReview, which is a cluster-wide right. */}}
{{- $_ = unset (default dict $given.identity) "service_accounts" }}
{{- end }}
{{- if hasKey $given "database_url" }}
{{- fail "config.database_url would show its password in a ConfigMap; give database.secretName" }}
{{- end }}
{{- range $key, $ours := $fixed }}
{{- if and (hasKey $given $key) (not (kindIs "map" $ours)) }}
{{- fail (printf "config.%s is the chart's to set; leave it out" $key) }}
{{- else if kindIs "map" (get $given $key) }}
{{- range keys $ours }}
{{- if hasKey (get $given $key) . }}
{{- fail (printf "config.%s.%s follows from the chart's other values; leave it out" $key .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if eq (int .Values.service.grpcPort) (int .Values.service.gatewayPort) }}
{{- fail "service.grpcPort and service.gatewayPort must differ" }}
{{- end }}
{{- mustMergeOverwrite $usual $given $fixed | toYaml }}
{{- end }}

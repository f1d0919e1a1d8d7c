image:
  # Where you pushed what deploy/Dockerfile builds, without the tag.
  repository: marshalyard
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one needs PostgreSQL.
replicas: 1

database:
  # A Secret whose key `url` holds postgres://USER:PASSWORD@HOST/DATABASE. Without one, SQLite on a volume.
  secretName: ""
  secretKey: url
  # That volume. It must not be NFS, and it outlasts an uninstall.
  size: 20Gi
  storageClassName: ""

adminToken:
  # A Secret whose key `token` holds 32 or more random characters. Without one, the chart makes RELEASE-admin.
  secretName: ""

tasks:
  # By default RELEASE-tasks. It cannot be the server's.
  namespace: ""
  # It outlasts an uninstall, since it holds users' claims and secrets.
  createNamespace: true
  # Those that virtual clusters name. They must exist.
  otherNamespaces: []

# Only the server and a task's own replicas reach its pods.
networkPolicies: true

service:
  type: ClusterIP
  annotations: {}
  grpcPort: 50051
  gatewayPort: 8080
  # Listens on IPv6 too.
  ipv6: false

tls:
  # A Secret with tls.crt and tls.key, for the server's own TLS on both ports.
  secretName: ""
  # Accepts client certificates from the authority in that Secret's ca.crt.
  clientCertificates: false

ingress:
  className: ""
  grpc:
    # With a host, an Ingress is made. Its controller must speak HTTP/2 to the server.
    host: ""
    tlsSecretName: ""
    annotations: {}
  gateway:
    # With a domain, an Ingress is made for every host below it. Its controller must pass WebSockets.
    domain: ""
    tlsSecretName: ""
    annotations: {}

# Any keys of docs/reference/configuration.md, but for those that follow from the values above.
config:
  identity:
    service_accounts:
      audiences: [marshalyard]
  limits:
    calls_per_second: 200
  telemetry:
    log_format: json

resources:
  requests:
    cpu: 250m
    memory: 512Mi
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# More for the server's container, such as YARD_LOG, or the authority of an identity provider.
env: []
volumes: []
volumeMounts: []

image:
  # The repository that you pushed the server's image to, without the tag. deploy/Dockerfile builds the image.
  repository: marshalyard
  # The image's tag. Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The number of servers. More than one server needs PostgreSQL: set database.secretName.
replicas: 1

database:
  # The name of a Secret that holds postgres://USER:PASSWORD@HOST/DATABASE under the key that secretKey names.
  # If this is empty, the server uses SQLite on a volume.
  secretName: ""
  secretKey: url
  # The size and storage class of the SQLite volume. The volume must not be on NFS. An uninstall keeps the volume.
  size: 20Gi
  storageClassName: ""

adminToken:
  # The name of a Secret whose key `token` holds the admin's token: 32 or more random characters.
  # If this is empty, the chart creates the Secret RELEASE-admin, where RELEASE is the name of the Helm release.
  secretName: ""

tasks:
  # The namespace that tasks run in. It cannot be the server's namespace. Default: RELEASE-tasks.
  namespace: ""
  # Whether the chart creates the tasks' namespace. An uninstall keeps the namespace, because it holds users'
  # PersistentVolumeClaims and secrets.
  createNamespace: true
  # The other namespaces that virtual clusters run their tasks in. These namespaces must already exist.
  otherNamespaces: []

# Whether to create NetworkPolicies, so that only the server and a task's own replicas can reach the task's pods.
networkPolicies: true

service:
  type: ClusterIP
  annotations: {}
  grpcPort: 50051
  gatewayPort: 8080
  # Whether the server listens on IPv6 as well as IPv4.
  ipv6: false

tls:
  # The name of a Secret with tls.crt and tls.key. If set, the server itself serves TLS on the gRPC and gateway ports.
  secretName: ""
  # Whether the server accepts client certificates from the certificate authority in that Secret's ca.crt.
  clientCertificates: false

ingress:
  className: ""
  grpc:
    # The host name of the gRPC API and the dashboard. If set, the chart creates an Ingress for this host.
    # The ingress controller must speak HTTP/2 to the server.
    host: ""
    tlsSecretName: ""
    annotations: {}
    # The annotations of a second Ingress for the same host, which carries the dashboard's WebSockets over HTTP/1.1.
    websocketAnnotations: {}
  gateway:
    # The domain of the gateway, through which browsers reach notebooks, TensorBoards and other endpoints. If set, the
    # chart creates one Ingress that covers every host below this domain. The ingress controller must pass WebSockets.
    domain: ""
    tlsSecretName: ""
    annotations: {}

monitoring:
  # Whether to create a PodMonitor, with which the Prometheus Operator scrapes the servers.
  podMonitor: false
  # Whether to create a PrometheusRule with the alerts. It needs the PodMonitor.
  alerts: false
  # Whether to create a ConfigMap with the dashboard, which has the label that Grafana's sidecar looks for.
  dashboard: false
  # More labels for these three objects, such as those by which your Prometheus selects monitors and rules.
  labels: {}
  # The URL of your copy of the folder docs. Each alert links to its runbook below this URL.
  docsUrl: docs

# The server's configuration. It takes any key of docs/reference/configuration.md, except the keys that the chart sets
# from the values above.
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
# Extra environment variables, volumes and mounts for the server's container. Use them, for example, to set YARD_LOG or
# to mount the certificate authority of an identity provider.
env: []
volumes: []
volumeMounts: []

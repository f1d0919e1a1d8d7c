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
  # Whether to copy the installation from the SQLite volume to PostgreSQL before the server starts. Set this for one
  # upgrade, as docs/admins/postgresql.md describes.
  copyFromSqlite: false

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
  # The Pod Security levels of the namespace that the chart creates: privileged, baseline, restricted, or "" for the
  # cluster's default. To enforce baseline, no storage may be a host path. To enforce restricted, the virtual clusters
  # also need pod.restricted.
  podSecurity: {enforce: "", warn: baseline, audit: baseline}
  egress:
    # Whether a NetworkPolicy limits tasks to DNS, the server, each other, and the rules in `allow`.
    restricted: false
    # A list of NetworkPolicy egress rules. This one allows the internet, but no private network or metadata service.
    allow:
      - to:
          - ipBlock:
              cidr: 0.0.0.0/0
              except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]

setup:
  # Files in the form that `yard export` prints, which a Job applies after each install and upgrade. Each key is a
  # file's name without its extension. Each value is the file's content, as text or as YAML.
  files: {}
  # Whether the Job also deletes what the files lack, as `yard apply --prune` does.
  prune: false
  # With tls.secretName, the key in that Secret of the authority that signed the certificate. With "", the Job trusts
  # the authorities that the image trusts.
  caKey: ca.crt
  # Annotations for the Job's pod, such as one that keeps a mesh's sidecar out.
  podAnnotations: {}

# Whether to create NetworkPolicies, so that only the server and a task's own replicas can reach the task's pods, and so
# that only those named in serverNetworkPolicy can reach the server.
networkPolicies: true

# Both lists hold NetworkPolicy peers, such as {namespaceSelector: ...} or {ipBlock: ...}.
serverNetworkPolicy:
  # Who may reach the API and the gateway. Tasks can always reach the API. Default: anyone.
  clients: []
  # Who may reach the metrics. Default: every pod outside the tasks' namespaces. While `clients` is empty, these peers
  # may reach every port of the pod, so that a sidecar's metrics can be read too.
  scrapers: []

rbac:
  # Whether the chart creates the server's roles and their bindings.
  create: true
  # Whether the server gets any cluster-wide right. Without these rights the server cannot see nodes, and callers cannot
  # use service account tokens.
  clusterWide: true

serviceAccount:
  create: true
  # Default: the name of the Helm release.
  name: ""
  annotations: {}

service:
  type: ClusterIP
  annotations: {}
  grpcPort: 50051
  gatewayPort: 8080
  # Whether the server listens on IPv6 as well as IPv4.
  ipv6: false
  # With the type LoadBalancer, the networks from which clients may connect.
  loadBalancerSourceRanges: []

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
priorityClassName: ""
# Fields that replace those of the pod's securityContext. The default ids are 65532, and none on OpenShift.
podSecurityContext: {}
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
# More containers for the server's pod. Make a proxy to the database an init container with `restartPolicy: Always`, so
# that the proxy also runs during database.copyFromSqlite.
extraContainers: []
extraInitContainers: []

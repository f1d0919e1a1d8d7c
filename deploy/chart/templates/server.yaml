{{- $sqlite := empty .Values.database.secretName }}
{{- if and $sqlite (gt (int .Values.replicas) 1) }}
{{- fail "replicas: SQLite has room for one server; give database.secretName" }}
{{- end }}
{{- $copies := .Values.database.copyFromSqlite }}
{{- if and $copies (or $sqlite (gt (int .Values.replicas) 1)) }}
{{- fail "database.copyFromSqlite needs database.secretName and one replica; add replicas after the copy" }}
{{- end }}
{{- $databaseUrl := dict "secretKeyRef" (dict "name" .Values.database.secretName "key" .Values.database.secretKey) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "yard.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if or $sqlite $copies }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "yard.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "yard.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $ours := dict "marshalyard.io/config" (include "yard.config" . | sha256sum) "prometheus.io/scrape" "true" "prometheus.io/port" "9090" }}
        {{- mustMergeOverwrite $ours .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "yard.serviceAccount" . | quote }}
      {{- include "yard.podSettings" . | nindent 6 }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "yard.selector" . | nindent 14 }}
      {{- if or $copies .Values.extraInitContainers }}
      initContainers:
        {{- range .Values.extraInitContainers }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
      {{- if $copies }}
        - name: copy-database
          {{- include "yard.containerSettings" . | nindent 10 }}
          command: [yard, database, copy, --data-dir, /var/lib/marshalyard]
          env:
            - {name: YARD_TARGET_DATABASE_URL, valueFrom: {{ toJson $databaseUrl }}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: sqlite, mountPath: /var/lib/marshalyard}
            - {name: scratch, mountPath: /tmp}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      {{- end }}
      containers:
        - name: server
          {{- include "yard.containerSettings" . | nindent 10 }}
          command: [yard, serve, --config, /etc/marshalyard/config/config.yaml]
          env:
            {{- if not $sqlite }}
            - {name: YARD_DATABASE_URL, valueFrom: {{ toJson $databaseUrl }}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: gateway, containerPort: 8080}
            - {name: telemetry, containerPort: 9090}
          # The kubelet's probes speak no TLS, and this port has none. A migration may take ten minutes.
          startupProbe: {grpc: {port: 9090}, periodSeconds: 1, failureThreshold: 600}
          readinessProbe: {grpc: {port: 9090}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 9090}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          {{- if not $sqlite }}
          # Until every node has stopped sending it new connections.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          {{- end }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/marshalyard}
            - {name: scratch, mountPath: /tmp}
            - {name: config, mountPath: /etc/marshalyard/config}
            - {name: admin, mountPath: /etc/marshalyard/admin}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/marshalyard/tls}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- range .Values.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        {{- if $copies }}
        - {name: sqlite, persistentVolumeClaim: {claimName: {{ .Release.Name | quote }}}}
        {{- end }}
        - name: data
          {{- if $sqlite }}
          persistentVolumeClaim: {claimName: {{ .Release.Name | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: scratch, emptyDir: {}}
        - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
        - {name: admin, secret: {secretName: {{ include "yard.tokenSecret" . | quote }}, defaultMode: 0440}}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "yard.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "yard.selector" . | nindent 6 }}

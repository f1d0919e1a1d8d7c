{{- $setup := default dict .Values.setup }}
{{- if and $setup.files (gt (int .Values.replicas) 0) }}
{{- $name := printf "%s-setup" .Release.Name }}
{{- $usesTls := not (empty .Values.tls.secretName) }}
{{- $hasOwnAuthority := and $usesTls $setup.caKey }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
data:
  {{- range $file, $content := $setup.files }}
  {{ printf "%s.yaml" $file | quote }}: {{ ternary $content (toYaml $content) (kindIs "string" $content) | toJson }}
  {{- end }}
---
# If the server refuses the files, this Job fails and so does the Helm command. The Job's log names the file and line.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "yard.setupLabels" . | nindent 8 }}
      annotations: {{ toJson (default dict $setup.podAnnotations) }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "yard.podSettings" . | nindent 6 }}
      containers:
        - name: apply
          {{- include "yard.containerSettings" . | nindent 10 }}
          command: [yard, apply, --file, /etc/marshalyard/setup, --wait, 4m{{ if $setup.prune }}, --prune{{ end }}]
          env:
            - {name: YARD_ADDRESS, value: {{ include "yard.address" . | quote }}}
            - name: YARD_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "yard.tokenSecret" . | quote }}, key: token}}
            {{- if $hasOwnAuthority }}
            - {name: YARD_CA_FILE, value: /etc/marshalyard/tls/ca.crt}
            {{- end }}
          volumeMounts:
            - {name: setup, mountPath: /etc/marshalyard/setup}
            {{- if $hasOwnAuthority }}
            - {name: tls, mountPath: /etc/marshalyard/tls}
            {{- end }}
      volumes:
        - {name: setup, configMap: {name: {{ quote $name }}}}
        {{- if $hasOwnAuthority }}
        - name: tls
          secret: {secretName: {{ quote .Values.tls.secretName }}, items: [{key: {{ quote $setup.caKey }}, path: ca.crt}]}
        {{- end }}
{{- end }}

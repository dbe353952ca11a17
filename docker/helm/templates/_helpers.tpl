{{- define "ccformer.labels" -}}
app.kubernetes.io/name: ccformer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The component keeps a training pod out of the Service and the disruption budget. */}}
{{- define "ccformer.serverLabels" -}}
{{ include "ccformer.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* Helm reads each number in a values file as a float, which `quote` renders as 5e+06. */}}
{{- define "ccformer.string" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}

{{- define "ccformer.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "ccformer.labels" . | nindent 2 }}
{{- end }}

{{- define "ccformer.pod" -}}
# A Service named ccformer would otherwise set CCFORMER_PORT to a tcp:// address.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: home
    persistentVolumeClaim:
      claimName: {{ required "set homeClaim to a ReadWriteMany claim" .Values.homeClaim | quote }}
  - name: tmp
    emptyDir: {}
{{- end }}

{{- define "ccformer.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Named by key, so that a pod without it stops instead of falling back to SQLite. */}}
{{- define "ccformer.store" -}}
- name: CCFORMER_STORE
  valueFrom:
    secretKeyRef:
      name: {{ required "set secret to the name of a Secret: see values.yaml" .Values.secret | quote }}
      key: CCFORMER_STORE
{{- end }}

{{- define "ccformer.step" -}}
{{- $job := .Values.retraining -}}
image: {{ required "set retraining.image to the train target of docker/Dockerfile" $job.image | quote }}
env:
  {{- include "ccformer.store" . | nindent 2 }}
  - name: OMP_NUM_THREADS
    valueFrom:
      resourceFieldRef: {resource: requests.cpu}
resources: {{ toJson $job.resources }}
{{ include "ccformer.containerSecurity" . }}
volumeMounts:
  - {name: home, mountPath: /var/lib/ccformer}
  - {name: tmp, mountPath: /tmp}
{{- end }}

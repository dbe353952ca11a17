{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "ccformer.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson $labels }}
spec:
  # The alerts and the dashboard look for job="ccformer".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "ccformer.labels" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson $labels }}
spec:
  {{- .Values.monitoring.alerts | nindent 2 }}
{{- end }}
{{- end }}

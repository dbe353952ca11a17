apiVersion: v1
kind: Service
metadata:
  {{- include "ccformer.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "ccformer.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- if .Values.grpc.enabled }}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: grpc}
    {{- end }}

apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ccformer.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "ccformer.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ccformer.serverLabels" . | nindent 8 }}
    spec:
      {{- include "ccformer.pod" . | nindent 6 }}
      # After the drain, requests in flight get up to 20 s.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "ccformer.serverLabels" . | nindent 14 }}
      containers:
        - name: server
          image: {{ required "set image to a build of docker/Dockerfile" .Values.image | quote }}
          args: [serve]
          ports:
            - {name: http, containerPort: 8000}
            {{- if .Values.grpc.enabled }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ .Values.secret | quote }}}
          env:
            {{- include "ccformer.store" . | nindent 12 }}
            - name: CCFORMER_DRAIN_SECONDS
              value: {{ include "ccformer.string" .Values.drainSeconds }}
            {{- if .Values.grpc.enabled }}
            - {name: CCFORMER_GRPC_PORT, value: "8001"}
            {{- end }}
            {{- if not (hasKey .Values.env "CCFORMER_THREADS") }}
            - name: CCFORMER_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ $name }}
              value: {{ include "ccformer.string" $value }}
            {{- end }}
          # The port opens once the live versions are loaded and warm.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Not /readyz: a restart does not fix an unavailable store.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          {{- include "ccformer.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/ccformer, readOnly: true}
            - {name: tmp, mountPath: /tmp}

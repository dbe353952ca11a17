# A KServe InferenceService. docs/open-inference.md lists what it needs.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: ccformer
  annotations:
    prometheus.kserve.io/port: "8000"
    prometheus.kserve.io/path: /metrics
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    # A Service named ccformer would otherwise set CCFORMER_PORT to a tcp:// address.
    enableServiceLinks: false
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 35
    containers:
      - name: kserve-container
        image: registry.example.com/ccformer:cpu # The `cpu` target of docker/Dockerfile.
        args: [serve]
        ports:
          - {containerPort: 8000, protocol: TCP}
        envFrom:
          - secretRef: {name: ccformer}
        env:
          # Named by key, so that a pod without it fails instead of falling back to SQLite.
          - name: CCFORMER_STORE
            valueFrom:
              secretKeyRef: {name: ccformer, key: CCFORMER_STORE}
          - {name: CCFORMER_DRAIN_SECONDS, value: "5"}
          - {name: CCFORMER_THREADS, value: "2"}
        resources:
          requests: {cpu: "2", memory: 3Gi}
          limits: {cpu: "2", memory: 3Gi}
        startupProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          periodSeconds: 2
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
          periodSeconds: 2
          timeoutSeconds: 2
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
          - {name: home, mountPath: /var/lib/ccformer, readOnly: true}
          - {name: tmp, mountPath: /tmp}
    volumes:
      - name: home
        persistentVolumeClaim: {claimName: ccformer-home, readOnly: true}
      - name: tmp
        emptyDir: {}

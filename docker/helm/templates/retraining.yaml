{{- if .Values.retraining.enabled }}
{{- $job := .Values.retraining }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "ccformer.metadata" . | nindent 2 }}
spec:
  schedule: {{ $job.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A retry would train the same version, and `promote` would reject it again.
      backoffLimit: 0
      activeDeadlineSeconds: {{ int $job.deadlineSeconds }}
      template:
        metadata:
          labels:
            {{- include "ccformer.labels" . | nindent 12 }}
            app.kubernetes.io/component: retraining
        spec:
          {{- include "ccformer.pod" . | nindent 10 }}
          restartPolicy: Never
          nodeSelector: {{ toJson $job.nodeSelector }}
          tolerations: {{ toJson $job.tolerations }}
          # Pruning comes first, so that a series of rejected versions cannot fill the volume.
          initContainers:
            - name: prune
              args: [models, prune, --keep, {{ include "ccformer.string" $job.keepVersions }}]
              {{- include "ccformer.step" . | nindent 14 }}
          containers:
            - name: train
              # Status 3 means no new events. Promoting the newest version then could undo a rollback.
              command:
                - sh
                - -c
                - |
                  ccformer train --from "$0" "$@"
                  case $? in
                    0) exec ccformer promote "$0" ;;
                    3) exit 0 ;;
                    *) exit 1 ;;
                  esac
              args:
                {{- range prepend $job.options $job.model }}
                - {{ include "ccformer.string" . }}
                {{- end }}
              {{- include "ccformer.step" . | nindent 14 }}
{{- end }}

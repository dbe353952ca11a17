groups:
  - name: ccformer
    rules:
      - alert: CcformerReplicaDown
        expr: up{job="ccformer"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is unreachable."

      - alert: CcformerNoReplicas
        # On Kubernetes a replica that is gone leaves no series, not a 0.
        expr: (sum(up{job="ccformer"}) or vector(0)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is reachable.

      - alert: CcformerStoreDown
        expr: ccformer_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store, so requests get a 503."

      - alert: CcformerWorkerRestarts
        expr: increase(ccformer_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The worker processes of {{ $labels.instance }} keep exiting."

      - alert: CcformerErrors
        expr: >-
          sum by (route) (rate(ccformer_requests_total{route!="probe", status=~"5.."}[5m]))
          / sum by (route) (rate(ccformer_requests_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.route }} requests fail."

      - alert: CcformerOverloaded
        expr: sum by (instance, queue) (rate(ccformer_shed_total[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejects requests because its {{ $labels.queue }} queue is too long."

      - alert: CcformerSlowRanking
        expr: >-
          histogram_quantile(0.99,
          sum by (model, le) (rate(ccformer_request_seconds_bucket{route=~"rank|recommend"}[5m])))
          > 0.06
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.model }} is above 60 ms."

      - alert: CcformerVersionRefused
        expr: ccformer_version_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load a version of {{ $labels.model }}. Its log says why."

      - alert: CcformerModelStale
        # Only models that rank: a baseline that is kept live but unused may grow old.
        expr: >-
          ((time() - max by (model) (ccformer_model_trained_through_seconds)) / 86400
          and sum by (model) (rate(ccformer_candidates_total[1h])) > 0)
          > 14
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has learned nothing from the last 14 days."

      - alert: CcformerUnknownItems
        expr: >-
          sum by (model) (rate(ccformer_feature_gaps_total{group="item", feature="id", kind="unseen"}[30m]))
          / sum by (model) (rate(ccformer_feature_values_total{group="item", feature="id"}[30m]))
          > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} never saw most of its candidates. Retrain, or check the form of the ids."

      - alert: CcformerNoEvents
        expr: >-
          (sum(rate(ccformer_events_written_total[30m]))
          and sum(rate(ccformer_candidates_total[30m])) > 0)
          == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Rankings are served but no events arrive, so histories are going stale.

# promtool test rules docker/prometheus/alerts.test.yml
# Each case has a series that must fire beside one that must not.
rule_files: [alerts.yml]

tests:
  - name: one replica fails, then the other
    interval: 1m
    input_series:
      - {series: 'up{job="ccformer", instance="a"}', values: 0x30}
      - {series: 'up{job="ccformer", instance="b"}', values: 1x10 0x9}
      - {series: 'up{job="other", instance="c"}', values: 1x30}
    alert_rule_test:
      - {alertname: CcformerReplicaDown, eval_time: 4m}
      - alertname: CcformerReplicaDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: ccformer, instance: a}
            exp_annotations: {summary: a is unreachable.}
      - {alertname: CcformerNoReplicas, eval_time: 10m}
      - alertname: CcformerNoReplicas
        eval_time: 13m
        exp_alerts: &no_replicas
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica is reachable.}

  - name: no replica exists
    interval: 1m
    alert_rule_test:
      - {alertname: CcformerNoReplicas, eval_time: 2m, exp_alerts: *no_replicas}

  - name: worker restarts
    interval: 1m
    input_series:
      - {series: 'ccformer_worker_restarts_total{instance="a"}', values: 0+1x30}
      - {series: 'ccformer_worker_restarts_total{instance="b"}', values: 0x10 1x20}
    alert_rule_test:
      - alertname: CcformerWorkerRestarts
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The worker processes of a keep exiting.}

  - name: the store and the versions
    interval: 1m
    input_series:
      - {series: 'ccformer_store_up{instance="a"}', values: 0x10}
      - {series: 'ccformer_store_up{instance="b"}', values: 1x9 0}
      - {series: 'ccformer_version_refused{instance="a", model="ccformer"}', values: 1x10}
      - {series: 'ccformer_version_refused{instance="a", model="dlrm"}', values: 1 1 0x8}
    alert_rule_test:
      - alertname: CcformerStoreDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot reach the store, so requests get a 503."}
      - alertname: CcformerVersionRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: ccformer}
            exp_annotations: {summary: a cannot load a version of ccformer. Its log says why.}

  - name: failures count, but not callers' mistakes or probes
    interval: 1m
    input_series:
      - {series: 'ccformer_requests_total{route="rank", model="ccformer", status="200"}', values: 0+950x20}
      - {series: 'ccformer_requests_total{route="rank", status="503"}', values: 0+50x20}
      - {series: 'ccformer_requests_total{route="events", status="422"}', values: 0+900x20}
      - {series: 'ccformer_requests_total{route="events", status="503"}', values: 0+1x20}
      - {series: 'ccformer_requests_total{route="probe", status="503"}', values: 0+10x20}
      - {series: 'ccformer_shed_total{instance="a", queue="rank", reason="full"}', values: 0+120x20}
      - {series: 'ccformer_shed_total{instance="a", queue="store", reason="full"}', values: 0+1x20}
    alert_rule_test:
      - alertname: CcformerErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, route: rank}
            exp_annotations: {summary: 5% of rank requests fail.}
      - alertname: CcformerOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, queue: rank}
            exp_annotations: {summary: a rejects requests because its rank queue is too long.}

  - name: a slow tail
    interval: 1m
    input_series:
      - {series: 'ccformer_request_seconds_bucket{route="rank", model="ccformer", le="0.05"}', values: 0+100x20}
      - {series: 'ccformer_request_seconds_bucket{route="rank", model="ccformer", le="0.1"}', values: 0+100x20}
      - {series: 'ccformer_request_seconds_bucket{route="rank", model="ccformer", le="+Inf"}', values: 0+100x20}
      - {series: 'ccformer_request_seconds_bucket{route="rank", model="dlrm", le="0.05"}', values: 0+95x20}
      - {series: 'ccformer_request_seconds_bucket{route="rank", model="dlrm", le="0.1"}', values: 0+100x20}
      - {series: 'ccformer_request_seconds_bucket{route="rank", model="dlrm", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: CcformerSlowRanking
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: dlrm}
            exp_annotations: {summary: The p99 of dlrm is above 60 ms.}

  - name: an old model, whose items are gone
    interval: 1m
    input_series:
      # The clock starts at 0, so this is 15 days ago.
      - {series: 'ccformer_model_trained_through_seconds{model="old"}', values: -1296000x70}
      - {series: 'ccformer_model_trained_through_seconds{model="unused"}', values: -1296000x70}
      - {series: 'ccformer_model_trained_through_seconds{model="new"}', values: 0x70}
      - {series: 'ccformer_candidates_total{model="old"}', values: 0+100x70}
      - {series: 'ccformer_candidates_total{model="unused"}', values: 100x70}
      - {series: 'ccformer_candidates_total{model="new"}', values: 0+100x70}
      - {series: 'ccformer_feature_values_total{model="old", group="item", feature="id"}', values: 0+100x70}
      - {series: 'ccformer_feature_values_total{model="new", group="item", feature="id"}', values: 0+100x70}
      - {series: 'ccformer_feature_gaps_total{model="old", group="item", feature="id", kind="unseen"}', values: 0+60x70}
      - {series: 'ccformer_feature_gaps_total{model="new", group="item", feature="id", kind="unseen"}', values: 0+5x70}
      - {series: 'ccformer_feature_gaps_total{model="new", group="user", feature="id", kind="unseen"}', values: 0+90x70}
    alert_rule_test:
      - alertname: CcformerModelStale
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, model: old}
            exp_annotations: {summary: old has learned nothing from the last 14 days.}
      - alertname: CcformerUnknownItems
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, model: old}
            exp_annotations:
              summary: old never saw most of its candidates. Retrain, or check the form of the ids.

  - name: events stop, and later rankings do
    interval: 1m
    input_series:
      - {series: ccformer_events_written_total, values: 0+10x40 400x120}
      - {series: ccformer_candidates_total, values: 0+100x110 11000x50}
    alert_rule_test:
      - {alertname: CcformerNoEvents, eval_time: 40m}
      - alertname: CcformerNoEvents
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Rankings are served but no events arrive, so histories are going stale.
      - {alertname: CcformerNoEvents, eval_time: 160m}

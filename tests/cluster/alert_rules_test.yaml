# The unit tests of the alert rules, for `promtool test rules`.
rule_files: [../../deploy/chart/monitoring/alerts.yaml]
tests:
  - name: nothing fires for a healthy installation, through a failover and the loss of one server
    interval: 1m
    input_series:
      - {series: 'up{job="marshalyard", instance="a"}', values: 1+0x9 0+0x20}
      - {series: 'up{job="marshalyard", instance="b"}', values: 1+0x30}
      - {series: 'yard_leader{job="marshalyard", instance="a"}', values: 1+0x9 stale}
      - {series: 'yard_leader{job="marshalyard", instance="b"}', values: 0+0x10 1+0x19}
      - {series: 'yard_database_up{job="marshalyard", instance="b"}', values: 1+0x9 0 1+0x19}
      - {series: 'yard_watch_staleness_seconds{job="marshalyard", instance="b"}', values: 0+0x9 45 0+0x19}
      - {series: 'yard_calls_total{job="marshalyard", code="OK"}', values: 0+100x30}
      - {series: 'yard_calls_total{job="marshalyard", code="NOT_FOUND"}', values: 0+100x30}
      - {series: 'yard_calls_total{job="marshalyard", code="UNAVAILABLE"}', values: 0+5x30}
      - {series: 'yard_commit_duration_seconds_bucket{job="marshalyard", le="0.512"}', values: 0+95x30}
      - {series: 'yard_commit_duration_seconds_bucket{job="marshalyard", le="+Inf"}', values: 0+100x30}
      - {series: 'yard_log_lag_seconds_bucket{job="marshalyard", le="32"}', values: 0+95x30}
      - {series: 'yard_log_lag_seconds_bucket{job="marshalyard", le="+Inf"}', values: 0+100x30}
      - {series: 'yard_attempts_ended_total{job="marshalyard", reason="NONZERO_EXIT"}', values: 0+10x30}
      - {series: 'yard_attempts_ended_total{job="marshalyard", reason="NODE_LOST"}', values: 0+0x9 3+0x20}
      - {series: 'yard_longest_wait_seconds{job="marshalyard", reason="AWAITING_DEPENDENCY"}', values: 90000+0x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: an alert fires if every server is down
    interval: 1m
    input_series:
      - {series: 'up{job="marshalyard", instance="a"}', values: 1+0x4 0+0x25}
      - {series: 'up{job="another", instance="b"}', values: 1+0x30}
    promql_expr_test: &down
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{alertname="MarshalyardDown"}', value: 1}]

  - name: the same alert fires if the servers' pods are gone, so that Prometheus has no target left
    interval: 1m
    input_series:
      - {series: 'up{job="marshalyard", instance="a"}', values: 1+0x4 stale}
    promql_expr_test: *down

  - name: each of the other alerts fires for its own fault
    interval: 1m
    input_series:
      - {series: 'up{job="marshalyard", instance="a"}', values: 1+0x30}
      - {series: 'yard_leader{job="marshalyard", instance="a"}', values: 0+0x30}
      - {series: 'yard_database_up{job="marshalyard", instance="a"}', values: 0+0x30}
      - {series: 'yard_watch_staleness_seconds{job="marshalyard", instance="a"}', values: 0+60x30}
      - {series: 'yard_calls_total{job="marshalyard", code="OK"}', values: 0+90x30}
      - {series: 'yard_calls_total{job="marshalyard", code="INTERNAL"}', values: 0+10x30}
      - {series: 'yard_commit_duration_seconds_bucket{job="marshalyard", le="1.024"}', values: 0+80x30}
      - {series: 'yard_commit_duration_seconds_bucket{job="marshalyard", le="+Inf"}', values: 0+100x30}
      - {series: 'yard_log_lag_seconds_bucket{job="marshalyard", le="64"}', values: 0+80x30}
      - {series: 'yard_log_lag_seconds_bucket{job="marshalyard", le="+Inf"}', values: 0+100x30}
      - {series: 'yard_attempts_ended_total{job="marshalyard", reason="NODE_LOST"}', values: 0+1x30}
      - {series: 'yard_longest_wait_seconds{job="marshalyard", reason="AWAITING_CAPACITY"}', values: 90000+0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MarshalyardLeaderCountWrong"}', value: 1}
          - {labels: '{alertname="MarshalyardDatabaseUnreachable"}', value: 1}
          - {labels: '{alertname="MarshalyardWatchStale"}', value: 1}
          - {labels: '{alertname="MarshalyardCallsFailing"}', value: 1}
          - {labels: '{alertname="MarshalyardCommitsSlow"}', value: 1}
          - {labels: '{alertname="MarshalyardLogsBehind"}', value: 1}
          - {labels: '{alertname="MarshalyardClusterFaults"}', value: 1}
          - {labels: '{alertname="MarshalyardTaskWaitsLong"}', value: 1}

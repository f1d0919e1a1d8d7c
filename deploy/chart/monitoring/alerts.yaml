# Prometheus' alert rules for one installation, whose servers are scraped as the job `marshalyard`. The chart replaces
# that name and the start of each `runbook_url`. tests/cluster/alert_rules_test.yaml has the rules' unit tests.
groups:
  - name: marshalyard
    rules:
      - alert: MarshalyardDown
        expr: absent(up{job="marshalyard"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can reach no Marshalyard server.
          runbook_url: docs/admins/runbooks.md#marshalyarddown
      - alert: MarshalyardLeaderCountWrong
        expr: sum(yard_leader{job="marshalyard"}) != 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Marshalyard has {{ $value }} leaders, and needs exactly one.
          runbook_url: docs/admins/runbooks.md#marshalyardleadercountwrong
      - alert: MarshalyardDatabaseUnreachable
        expr: yard_database_up{job="marshalyard"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The Marshalyard server {{ $labels.instance }} cannot reach its database.
          runbook_url: docs/admins/runbooks.md#marshalyarddatabaseunreachable
      - alert: MarshalyardWatchStale
        expr: yard_watch_staleness_seconds{job="marshalyard"} > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The Marshalyard server {{ $labels.instance }} cannot watch Kubernetes.
          runbook_url: docs/admins/runbooks.md#marshalyardwatchstale
      - alert: MarshalyardCallsFailing
        expr: >-
          sum(rate(yard_calls_total{job="marshalyard", code=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
          / sum(rate(yard_calls_total{job="marshalyard"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of the calls to Marshalyard fail through no fault of their callers.
          runbook_url: docs/admins/runbooks.md#marshalyardcallsfailing
      - alert: MarshalyardCommitsSlow
        expr: >-
          histogram_quantile(0.9, sum by (le) (rate(yard_commit_duration_seconds_bucket{job="marshalyard"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Marshalyard's database often takes more than a second for a commit.
          runbook_url: docs/admins/runbooks.md#marshalyardcommitsslow
      - alert: MarshalyardLogsBehind
        expr: >-
          histogram_quantile(0.9, sum by (le) (rate(yard_log_lag_seconds_bucket{job="marshalyard"}[5m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The output of tasks often takes more than a minute to reach their logs.
          runbook_url: docs/admins/runbooks.md#marshalyardlogsbehind
      - alert: MarshalyardClusterFaults
        expr: >-
          sum by (reason) (increase(yard_attempts_ended_total{job="marshalyard",
          reason=~"NODE_LOST|REPLICA_LOST|REJECTED_BY_NODE|PEER_UNREACHABLE"}[1h])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than ten attempts have ended with {{ $labels.reason }} within an hour.
          runbook_url: docs/admins/runbooks.md#marshalyardclusterfaults
      - alert: MarshalyardTaskWaitsLong
        expr: >-
          max by (virtual_cluster) (yard_longest_wait_seconds{job="marshalyard",
          reason=~"AWAITING_CAPACITY|RESERVED|EXCEEDS_CAPACITY"}) > 86400
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A task of {{ $labels.virtual_cluster }} has waited for resources for more than a day.
          runbook_url: docs/admins/runbooks.md#marshalyardtaskwaitslong

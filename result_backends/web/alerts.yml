# Alert rules for the dashboard's /metrics. They expect its job to be named result_backends.
#
# Every metric here is a gauge, which falls as records expire, so rate() and increase() would lie.
groups:
  - name: result_backends
    rules:
      - alert: ResultBackendsDashboardDown
        expr: up{job="result_backends"} == 0 or absent(up{job="result_backends"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The dashboard cannot be scraped, so no other alert on tasks can fire.

      - alert: ResultBackendsStoreDown
        expr: result_backends_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The result store does not answer.

      - alert: ResultBackendsFiguresMissing
        expr: |
          (result_backends_reading_ok == 0 and ignoring (part) result_backends_store_up == 1)
          unless (
            result_backends_reading_ok{part="tasks"}
            and ignoring (part) result_backends_store_can_list == 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The figures of the {{ $labels.part }} cannot be read. The dashboard's log says why.

      - alert: ResultBackendsTasksFailing
        expr: |
          sum without (state) (result_backends_recent_tasks{state="FAILURE"} >= 5)
          / sum without (state) (result_backends_recent_tasks{state=~"SUCCESS|FAILURE"}) > 0.1
        # A burst of failures is recent for only 5 minutes, so this must be shorter than that.
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the recent runs of {{ or $labels.name "unnamed tasks" }} have failed.'

      - alert: ResultBackendsQueueStalled
        expr: result_backends_oldest_queued_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.name "An unnamed task" }} has waited {{ $value | humanizeDuration }} for a worker.'

      - alert: ResultBackendsWorkerLost
        expr: result_backends_workers{state="lost"} > 0
        # After an outage all look lost for a moment. A dead one is swept away in under 3 minutes.
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'Workers that show no sign of life: {{ $value }}.'

      - alert: ResultBackendsTasksLost
        expr: result_backends_lost_tasks > 0
        # By then the living workers have failed the tasks that they may.
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Runs of {{ or $labels.name "unnamed tasks" }} that have lost their worker: {{ $value }}.'

      - alert: ResultBackendsSpoolStuck
        expr: max without (source) (result_backends_spool_age_seconds) > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A result has waited {{ $value | humanizeDuration }} in a spool.

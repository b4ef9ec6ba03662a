# Cases for `promtool test rules`. Each series has one value a minute, and the last is at 20m.
rule_files: [../../result_backends/web/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a dashboard that is down or is no target
    interval: 1m
    input_series:
      - {series: 'up{job="result_backends"}', values: 1 0 1 0x9 1 stale}
      - {series: 'up{job="another"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 7m, alertname: ResultBackendsDashboardDown}
      - eval_time: 8m
        alertname: ResultBackendsDashboardDown
        exp_alerts: &dashboard_down
          - exp_labels: {job: result_backends, severity: warning}
            exp_annotations: {summary: 'The dashboard cannot be scraped, so no other alert on tasks can fire.'}
      - {eval_time: 13m, alertname: ResultBackendsDashboardDown}
      - {eval_time: 20m, alertname: ResultBackendsDashboardDown, exp_alerts: *dashboard_down}

  - name: an outage is one alert, and a blip is none
    interval: 1m
    input_series:
      - {series: result_backends_store_up, values: 1 0 1 0x17}
      - {series: result_backends_store_can_list, values: 1x20}
      - {series: 'result_backends_reading_ok{part="tasks"}', values: 1 0 1 0x17}
    alert_rule_test:
      - {eval_time: 1m, alertname: ResultBackendsStoreDown}
      - eval_time: 4m
        alertname: ResultBackendsStoreDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: The result store does not answer.}
      - {eval_time: 20m, alertname: ResultBackendsFiguresMissing}

  - name: figures are missing only where the store could give them
    interval: 1m
    input_series:
      - {series: 'result_backends_store_up{instance="sql"}', values: 1x20}
      - {series: 'result_backends_store_can_list{instance="sql"}', values: 1x20}
      - {series: 'result_backends_reading_ok{instance="sql", part="tasks"}', values: 0x20}
      - {series: 'result_backends_reading_ok{instance="sql", part="workers"}', values: 1x20}
      - {series: 'result_backends_store_up{instance="memcached"}', values: 1x20}
      - {series: 'result_backends_store_can_list{instance="memcached"}', values: 0x20}
      - {series: 'result_backends_reading_ok{instance="memcached", part="tasks"}', values: 0x20}
      - {series: 'result_backends_reading_ok{instance="memcached", part="workers"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: ResultBackendsFiguresMissing}
      - eval_time: 15m
        alertname: ResultBackendsFiguresMissing
        exp_alerts:
          - exp_labels: {instance: sql, part: tasks, severity: warning}
            exp_annotations: {summary: The figures of the tasks cannot be read. The dashboard's log says why.}
          - exp_labels: {instance: memcached, part: workers, severity: warning}
            exp_annotations: {summary: The figures of the workers cannot be read. The dashboard's log says why.}

  - name: a burst of failures fires and ends, whatever expires meanwhile
    interval: 1m
    input_series:
      - {series: 'result_backends_recent_tasks{name="burst", state="FAILURE"}', values: 0 50x4 0x14}
      - {series: 'result_backends_recent_tasks{name="burst", state="SUCCESS"}', values: 50x20}
      - {series: 'result_backends_recent_tasks{name="burst", state="REVOKED"}', values: 900x20}
      - {series: 'result_backends_tasks{name="burst", state="FAILURE"}', values: 9000-400x20}
      - {series: 'result_backends_recent_tasks{state="FAILURE"}', values: 0 5x4 0x14}
      - {series: 'result_backends_recent_tasks{state="SUCCESS"}', values: 0x20}
      - {series: 'result_backends_recent_tasks{name="busy", state="FAILURE"}', values: 50x20}
      - {series: 'result_backends_recent_tasks{name="busy", state="SUCCESS"}', values: 5000x20}
      - {series: 'result_backends_recent_tasks{name="rare", state="FAILURE"}', values: 4x20}
      - {series: 'result_backends_recent_tasks{name="rare", state="SUCCESS"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: ResultBackendsTasksFailing}
      - eval_time: 3m
        alertname: ResultBackendsTasksFailing
        exp_alerts:
          - exp_labels: {name: burst, severity: warning}
            exp_annotations: {summary: 50% of the recent runs of burst have failed.}
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 100% of the recent runs of unnamed tasks have failed.}
      - {eval_time: 6m, alertname: ResultBackendsTasksFailing}

  - name: a queue that stands still, beside one that is only long
    interval: 1m
    input_series:
      - {series: 'result_backends_oldest_queued_age_seconds{name="stalled"}', values: 600+60x20}
      - {series: 'result_backends_oldest_queued_age_seconds{name="long"}', values: 800x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: ResultBackendsQueueStalled}
      - eval_time: 11m
        alertname: ResultBackendsQueueStalled
        exp_alerts:
          - exp_labels: {name: stalled, severity: warning}
            exp_annotations: {summary: stalled has waited 21m 0s for a worker.}

  - name: a death fires before its sweep, and the moment after an outage does not
    interval: 1m
    input_series:
      - {series: 'result_backends_workers{state="lost"}', values: 0 8 0 0 1 1 0x14}
      - {series: 'result_backends_workers{state="alive"}', values: 8 0 8 8 7x16}
      - {series: 'result_backends_lost_tasks{name="swept"}', values: 0 9 0 0 2 2 0x14}
      - {series: 'result_backends_lost_tasks{name="late"}', values: 0 9 0 0 3x16}
    alert_rule_test:
      - {eval_time: 1m, alertname: ResultBackendsWorkerLost}
      - eval_time: 5m
        alertname: ResultBackendsWorkerLost
        exp_alerts:
          - exp_labels: {state: lost, severity: warning}
            exp_annotations: {summary: 'Workers that show no sign of life: 1.'}
      - {eval_time: 5m, alertname: ResultBackendsTasksLost}
      - eval_time: 9m
        alertname: ResultBackendsTasksLost
        exp_alerts:
          - exp_labels: {name: late, severity: warning}
            exp_annotations: {summary: 'Runs of late that have lost their worker: 3.'}

  - name: a spool that stays is one alert, and one that drains after an outage is none
    interval: 1m
    input_series:
      - {series: 'result_backends_spool_age_seconds{source="workers"}', values: 0 3600 0 240+60x17}
      - {series: 'result_backends_spool_age_seconds{source="local"}', values: 0 0 0 240+60x17}
    alert_rule_test:
      - {eval_time: 1m, alertname: ResultBackendsSpoolStuck}
      - {eval_time: 6m, alertname: ResultBackendsSpoolStuck}
      - eval_time: 7m
        alertname: ResultBackendsSpoolStuck
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A result has waited 8m 0s in a spool.}

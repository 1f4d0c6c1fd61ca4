# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: OutboxNoRelay
    interval: 1m
    input_series:
      - { series: 'up{job="outbox-relay", instance="one"}', values: '0x20' }
      - { series: 'up{job="outbox-relay", instance="two"}', values: '1x4 0x15' }
    alert_rule_test:
      - { alertname: OutboxNoRelay, eval_time: 5m, exp_alerts: [] }
      - alertname: OutboxNoRelay
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No relay can be scraped, so no other alert can fire
              description: Start a relay. Until then the backlog grows in PostgreSQL.

  - name: OutboxShardDown
    interval: 1m
    input_series:
      - { series: 'outbox_shard_up{shard="a", instance="one"}', values: '0x20' }
      - { series: 'outbox_shard_up{shard="a", instance="two"}', values: '1x4 0x15' }
    alert_rule_test:
      - { alertname: OutboxShardDown, eval_time: 5m, exp_alerts: [] }
      - alertname: OutboxShardDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, shard: a }
            exp_annotations:
              summary: No relay can read a
              description: Run outbox-relay doctor.

  - name: OutboxLagging
    interval: 1m
    input_series:
      - { series: 'outbox_oldest_event_age_seconds{shard="a", instance="one"}', values: '0x4 90+60x15' }
      - { series: 'outbox_shard_up{shard="a", instance="one"}', values: '1x20' }
      - { series: 'outbox_oldest_event_age_seconds{shard="paused", instance="one"}', values: '900x20' }
      - { series: 'outbox_shard_up{shard="paused", instance="one"}', values: '1x20' }
      - { series: 'outbox_paused{shard="paused", instance="one"}', values: '1x20' }
      - { series: 'outbox_oldest_event_age_seconds{shard="a", instance="two"}', values: '900x20' }
      - { series: 'outbox_shard_up{shard="a", instance="two"}', values: '0x20' }
    alert_rule_test:
      - { alertname: OutboxLagging, eval_time: 6m, exp_alerts: [] }
      - alertname: OutboxLagging
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, shard: a }
            exp_annotations:
              summary: An event in a has been undelivered for more than 60 seconds
              description: The console shows the cause of the lag.

  - name: OutboxPartitionsUnowned
    interval: 1m
    input_series:
      - { series: 'outbox_unowned_partitions{shard="a", instance="one"}', values: '0 8 0 0 0 8x15' }
      - { series: 'outbox_unowned_partitions{shard="paused", instance="one"}', values: '16x20' }
      - { series: 'outbox_paused{shard="paused", instance="one"}', values: '1x20' }
    alert_rule_test:
      - { alertname: OutboxPartitionsUnowned, eval_time: 5m, exp_alerts: [] }
      - alertname: OutboxPartitionsUnowned
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, shard: a }
            exp_annotations:
              summary: Partitions of a have no owner
              description: Run outbox-relay status, and read the relays' logs.

  - name: OutboxOutOfStep
    interval: 1m
    input_series:
      - { series: 'outbox_out_of_step_partitions{shard="a", instance="one"}', values: '0x4 16x15' }
    alert_rule_test:
      - { alertname: OutboxOutOfStep, eval_time: 5m, exp_alerts: [] }
      - alertname: OutboxOutOfStep
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, shard: a }
            exp_annotations:
              summary: Partitions of a are stopped after a restore
              description: Run outbox-relay migrate.

  - name: OutboxRelayNotReady
    interval: 1m
    input_series:
      - { series: 'outbox_ready{shard="a", instance="one"}', values: '1 0 1 1 1 0x15' }
      - { series: 'outbox_ready{shard="a", instance="two"}', values: '1x20' }
    alert_rule_test:
      - { alertname: OutboxRelayNotReady, eval_time: 6m, exp_alerts: [] }
      - alertname: OutboxRelayNotReady
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, shard: a, instance: one }
            exp_annotations:
              summary: one cannot deliver from a
              description: The relay's /readyz response gives the reason.

  - name: OutboxEventsParked
    interval: 1m
    input_series:
      - { series: 'outbox_parked_events{shard="a", instance="one"}', values: '0 3x20' }
      - { series: 'outbox_parked_events{shard="a", instance="two"}', values: '0 3x20' }
    alert_rule_test:
      - { alertname: OutboxEventsParked, eval_time: 5m, exp_alerts: [] }
      - alertname: OutboxEventsParked
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, shard: a }
            exp_annotations:
              summary: The broker rejects events from a
              description: Run outbox-relay parked list.

  - name: OutboxErrors
    interval: 1m
    input_series:
      - { series: 'outbox_errors_total{source="wal", instance="one"}', values: '0+2x20' }
      - { series: 'outbox_errors_total{source="sink", instance="one"}', values: '0 5x20' }
    alert_rule_test:
      - { alertname: OutboxErrors, eval_time: 9m, exp_alerts: [] }
      - alertname: OutboxErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: one, source: wal }
            exp_annotations:
              summary: one has recurring wal errors
              description: Read the relay's log.

  - name: OutboxPaused
    interval: 1m
    input_series:
      - { series: 'outbox_paused{shard="a", instance="one"}', values: '1x40' }
    alert_rule_test:
      - { alertname: OutboxPaused, eval_time: 29m, exp_alerts: [] }
      - alertname: OutboxPaused
        eval_time: 31m
        exp_alerts:
          - exp_labels: { severity: warning, shard: a }
            exp_annotations:
              summary: a has been paused for 30 minutes
              description: Run outbox-relay resume.

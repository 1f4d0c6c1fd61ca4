# Every relay reports on the whole shard, so those gauges are aggregated across relays with max or min, never summed.
groups:
  - name: outbox-relay
    rules:
      - alert: OutboxNoRelay
        expr: absent(up{job="outbox-relay"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No relay can be scraped, so no other alert can fire"
          description: Start a relay. Until then the backlog grows in PostgreSQL.

      - alert: OutboxShardDown
        expr: max by (shard) (outbox_shard_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No relay can read {{ $labels.shard }}"
          description: Run outbox-relay doctor.

      - alert: OutboxLagging
        expr: >-
          max by (shard) (outbox_oldest_event_age_seconds and on (instance, shard) outbox_shard_up == 1) > 60
          unless on (shard) outbox_paused == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "An event in {{ $labels.shard }} has been undelivered for more than 60 seconds"
          description: The console shows the cause of the lag.

      - alert: OutboxPartitionsUnowned
        expr: min by (shard) (outbox_unowned_partitions) > 0 unless on (shard) outbox_paused == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Partitions of {{ $labels.shard }} have no owner"
          description: Run outbox-relay status, and read the relays' logs.

      - alert: OutboxOutOfStep
        expr: max by (shard) (outbox_out_of_step_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Partitions of {{ $labels.shard }} are stopped after a restore"
          description: Run outbox-relay migrate.

      - alert: OutboxRelayNotReady
        expr: outbox_ready == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot deliver from {{ $labels.shard }}"
          description: The relay's /readyz response gives the reason.

      - alert: OutboxEventsParked
        expr: max by (shard) (outbox_parked_events) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The broker rejects events from {{ $labels.shard }}"
          description: Run outbox-relay parked list.

      - alert: OutboxErrors
        expr: sum by (instance, source) (rate(outbox_errors_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has recurring {{ $labels.source }} errors"
          description: Read the relay's log.

      - alert: OutboxPaused
        expr: max by (shard) (outbox_paused) == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.shard }} has been paused for 30 minutes"
          description: Run outbox-relay resume.

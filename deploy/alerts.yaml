# Prometheus alert rules for Penstock. docs/guides/monitoring.md lists the metrics.
groups:
  - name: penstock
    rules:
      - alert: PenstockFramesDropped
        expr: sum by (stream, host, cause) (rate(penstock_dropped_frames_total{cause!~"filtered|superseded|unmatched|branch_full|unconnected|no_consumer"}[2m])) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} is dropping frames on {{ $labels.host }}: {{ $labels.cause }}"

      - alert: PenstockBranchFailed
        expr: max by (host, pipeline, stage) (penstock_stage_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: "The stage {{ $labels.stage }} of {{ $labels.pipeline }} on {{ $labels.host }} is in a branch that has failed"

      - alert: PenstockStreamStalled
        expr: |
          sum by (stream, host) (rate(penstock_frames_total{role="consumer"}[1m])) == 0
          and sum by (stream, host) (rate(penstock_frames_total{role="consumer"}[1h])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No frames of {{ $labels.stream }} are reaching {{ $labels.host }}"

      # One alert for each phase whose p99 is twice what it was, and more than a millisecond longer.
      - alert: PenstockPhaseSlower
        expr: |
          histogram_quantile(0.99, sum by (stream, host, phase, le) (rate(penstock_phase_seconds_bucket[5m])))
          > 0.001 + 2 * histogram_quantile(0.99, sum by (stream, host, phase, le) (rate(penstock_phase_seconds_bucket[1h] offset 30m)))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.phase }} phase of {{ $labels.stream }} to {{ $labels.host }} has doubled at p99"

      - alert: PenstockZeroCopyLost
        expr: min by (stream, host) (penstock_zero_copy) == 0 and max by (stream, host) (max_over_time(penstock_zero_copy[1d])) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} to {{ $labels.host }} is no longer zero-copy"

      - alert: PenstockLinkFlapping
        expr: sum by (stream, host) (increase(penstock_reconnects_total[10m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The link of {{ $labels.stream }} to {{ $labels.host }} keeps breaking"

      - alert: PenstockPortErrors
        expr: max by (instance, port, counter) (rate(penstock_port_events_total{counter=~".*(err|timeout|out_of|downed).*"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.counter }} keeps rising on {{ $labels.port }} of {{ $labels.instance }}"

      - alert: PenstockSpansLost
        expr: rate(penstock_lost_spans_total[5m]) > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Spans from {{ $labels.instance }} are not reaching the collector"

# Two healthy hours, and then everything goes wrong.
rule_files: [../../../../deploy/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 30s
    input_series:
      - {series: 'penstock_frames_total{stream="s",host="h",role="consumer"}', values: 0+900x240 216000x60}
      - {series: 'penstock_dropped_frames_total{stream="s",host="h",cause="superseded"}', values: 0+5x300}
      - {series: 'penstock_dropped_frames_total{stream="s",host="h",cause="no_credit"}', values: 0x240 5+5x60}
      - {series: 'penstock_phase_seconds_bucket{stream="s",host="h",phase="transfer",le="0.001"}', values: 0+900x240 216000x60}
      - {series: 'penstock_phase_seconds_bucket{stream="s",host="h",phase="transfer",le="0.005"}', values: 0+900x300}
      - {series: 'penstock_phase_seconds_bucket{stream="s",host="h",phase="transfer",le="+Inf"}', values: 0+900x300}
      - {series: 'penstock_zero_copy{stream="s",host="h",link="rdma"}', values: 1x240 stale}
      - {series: 'penstock_zero_copy{stream="s",host="h",link="tcp"}', values: _x241 0x60}
      - {series: 'penstock_reconnects_total{stream="s",host="h"}', values: 0x240 1+1x60}
      - {series: 'penstock_port_events_total{instance="i",port="p",counter="packet_seq_err"}', values: 4x240 5+1x60}
      - {series: 'penstock_dropped_frames_total{stream="s",host="h",cause="unconnected"}', values: 0+5x300}
      - {series: 'penstock_stage_failed{host="h",pipeline="p",stage="x"}', values: 0x240 1x60}
      - {series: 'penstock_lost_spans_total{instance="i"}', values: 0x240 9+9x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 119m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 135m
        exp_samples:
          - {labels: '{alertname="PenstockFramesDropped"}', value: 1}
          - {labels: '{alertname="PenstockBranchFailed"}', value: 1}
          - {labels: '{alertname="PenstockStreamStalled"}', value: 1}
          - {labels: '{alertname="PenstockPhaseSlower"}', value: 1}
          - {labels: '{alertname="PenstockZeroCopyLost"}', value: 1}
          - {labels: '{alertname="PenstockLinkFlapping"}', value: 1}
          - {labels: '{alertname="PenstockPortErrors"}', value: 1}
          - {labels: '{alertname="PenstockSpansLost"}', value: 1}

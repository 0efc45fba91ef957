# Prometheus alert rules for ibweave. Scrape the SMs of one subnet as one job, whose name starts with "ibweave".

groups:
  - name: ibweave
    rules:
      - alert: IbweaveUnreachable
        expr: up{job=~"ibweave.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The SM at {{ $labels.instance }} does not respond"

      - alert: IbweaveNoMaster
        expr: >-
          group by (job) (up{job=~"ibweave.*"})
          unless on (job) ibweave_state{state="master"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No SM of {{ $labels.job }} is master"
          description: "Traffic continues, but link failures are not rerouted and PathRecord queries fail."

      - alert: IbweaveTwoMasters
        expr: sum by (job) (ibweave_state{state="master"}) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} SMs of {{ $labels.job }} are master"
          description: "The subnet is split, or the SMs do not trust each other."

      - alert: IbweaveSubnetPartlyUp
        expr: ibweave_subnet_up == 0 and on (job, instance) ibweave_state{state="master"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The subnet of {{ $labels.instance }} is only partly up"
          description: "`ibweave status` lists the faults."

      - alert: IbweaveError
        expr: ibweave_findings{level="error"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.code }} {{ $labels.title }} ({{ $value }})"
          description: "`ibweave status` names the ports and says what to do."

      # The codes excluded here are covered by the next two alerts, which name the link.
      - alert: IbweaveWarning
        expr: ibweave_findings{level="warning", code!~"IW601|IW602"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.code }} {{ $labels.title }} ({{ $value }})"
          description: "`ibweave status` names the ports and says what to do."

      - alert: IbweaveCableSlow
        expr: ibweave_cable_state{state="slow"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }}:{{ $labels.port }} to {{ $labels.peer }}:{{ $labels.peer_port }} runs below its supported width or speed"

      - alert: IbweaveCableErrors
        expr: ibweave_cable_state{state="errors"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }}:{{ $labels.port }} to {{ $labels.peer }}:{{ $labels.peer_port }} has errors"

      - alert: IbweaveAdministratorSlow
        expr: histogram_quantile(0.99, rate(ibweave_sa_latency_seconds_bucket[5m])) > 0.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The 99th percentile of SA latency exceeds 0.3 s at {{ $labels.instance }}"
          description: "`ibweave top` names the heaviest clients."

      - alert: IbweaveSmpTimeouts
        expr: rate(ibweave_smp_timeouts_total[5m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "SMPs keep timing out at {{ $labels.instance }}"

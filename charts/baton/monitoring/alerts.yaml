# A plain Prometheus rule file. It expects the labels that the chart's PodMonitor adds: namespace, pool, pod and role.
groups:
  - name: baton
    rules:
      - alert: BatonRouterDown
        expr: max by (namespace, pool) (up{pool!="", container="router"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router of {{ $labels.namespace }}/{{ $labels.pool }} answers."
          description: "Run: baton doctor {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonNoEngineReady
        # A pool that has scaled to zero knows no engine in any state.
        expr: |
          max by (namespace, pool) (baton_engines{state="ready"}) == 0
          and max by (namespace, pool) (baton_engines) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pool }} has engines, but none is ready."
          description: "Run: baton doctor {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonEngineUnhealthy
        expr: max by (namespace, pool, role) (baton_engines{state=~"down|silent|suspended"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} engine of {{ $labels.namespace }}/{{ $labels.pool }} is out of use."
          description: "Run: baton doctor {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonRequestsFailing
        expr: |
          sum by (namespace, pool) (rate(baton_requests_total{outcome="error"}[5m]))
          / sum by (namespace, pool) (rate(baton_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.namespace }}/{{ $labels.pool }} fail."
          description: The router's request log gives each one's error.

      - alert: BatonServingWhole
        expr: |
          sum by (namespace, pool) (
            rate(baton_fallbacks_total{reason=~"transfer-failed|failing-pair|no-handoff|no-prefill|no-decode"}[5m])
          ) / sum by (namespace, pool) (rate(baton_requests_total[5m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A fault makes {{ $labels.namespace }}/{{ $labels.pool }} serve requests on one engine."
          description: "Run: baton doctor {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonTransfersFailing
        expr: sum by (namespace, pool, pod) (increase(vllm:nixl_num_failed_transfers_total{pool!=""}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps failing to pull KV caches."
          description: "Run: baton doctor {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonLeasesExpiring
        expr: sum by (namespace, pool, pod) (increase(vllm:nixl_num_kv_expired_reqs_total{pool!=""}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} computes KV caches that nobody pulls."
          description: "Run: baton doctor {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonQueueBacklog
        expr: sum by (namespace, pool) (baton_queued_requests) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.namespace }}/{{ $labels.pool }} never empties."
          description: "Run: baton status {{ $labels.pool }} -n {{ $labels.namespace }}"

      - alert: BatonKVCacheFull
        expr: avg by (namespace, pool) (vllm:kv_cache_usage_perc{pool!="", role="decode"}) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The decode engines of {{ $labels.namespace }}/{{ $labels.pool }} are out of KV room."
          description: "Run: baton status {{ $labels.pool }} -n {{ $labels.namespace }}"

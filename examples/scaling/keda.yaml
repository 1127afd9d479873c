# KEDA sizes the pool `qwen` through /scale, from the demand that its routers export.
# The pool needs `spec.replicas`, and `spec.ratio` splits that between the roles. It must have no `spec.autoscaling`,
# or `recommendOnly: true`. Prometheus must scrape the routers: the chart's PodMonitor does that.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen
spec:
  scaleTargetRef:
    apiVersion: baton.dev/v1alpha1
    kind: InferencePool
    name: qwen
  minReplicaCount: 2
  maxReplicaCount: 16
  triggers:
    # The query gives the engines that prompts keep busy. At a ratio of 3:1 and 80% busy, that is 0.6 per engine.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(rate(baton_demand_prefill_seconds_total{namespace="default", pool="qwen"}[2m]))
        threshold: "0.6"
    # A quarter of the engines decode, each with room for 500,000 tokens. At 80% full, that is 100,000 per engine.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(baton_demand_decode_kv_tokens{namespace="default", pool="qwen"})
        threshold: "100000"

# The pool that sweep.yaml varies.
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-8B
    maxLength: 16384
  objectives:
    ttft: 1s
    tpot: 20ms

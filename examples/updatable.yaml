# A pool for reinforcement learning. The trainer writes checkpoints to a shared volume, and engines reload them in place.
# It needs a ReadWriteMany claim named training, with the model's files in base/.
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: policy
spec:
  model:
    name: Qwen/Qwen3-8B
    weights: {claimName: training, subPath: base}
    updatable: true
    # checkpoint: {path: /checkpoints/step-40, version: "40"}
  ratio: "1:3"
  drainTimeout: 5m  # the longest that an update waits for a reply on an engine
  rollout:
    maxUnavailable: 2  # engines that reload at a time, once the first has passed
    check: {prompt: "The capital of France is", answerContains: Paris}
  engine:
    rdma: {resource: rdma/ib}
    podTemplate:
      spec:
        containers:
          - name: vllm
            volumeMounts: [{name: weights, subPath: checkpoints, mountPath: /checkpoints, readOnly: true}]
  prefill: {cpu: 8, memory: 64Gi}
  decode: {cpu: 8, memory: 64Gi}
  router: {replicas: 2}

# A gated 70B model on four InfiniBand nodes of eight GPUs: three nodes prefill, and one decodes. It needs
#   kubectl create secret generic hugging-face --from-file=token=$HOME/.cache/huggingface/token
# and a ReadWriteMany claim named model-cache, of 200Gi or more.
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama-70b
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct  # add `revision: COMMIT` for production
    tokenSecret: {name: hugging-face, key: token}
    cache: {claimName: model-cache}
    kvCacheDtype: fp8
    maxLength: 131072
  replicas: 4
  ratio: "3:1"
  engine:
    startupTimeout: 1h
    rdma:
      resource: rdma/ib  # as `kubectl describe node` lists it
  prefill: {tensorParallel: 8, maxBatchedTokens: 16384, cpu: 32, memory: 256Gi}
  decode: {tensorParallel: 8, maxSequences: 512, cpu: 32, memory: 256Gi}
  objectives: {ttft: 3s, tpot: 50ms}
  router: {replicas: 2}

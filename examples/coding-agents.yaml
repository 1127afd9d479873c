# Qwen3-Coder for coding agents, on eight GPUs of 80 GB. docs/clients.md shows how to point them at it.
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: coder
spec:
  model:
    name: Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8  # add `revision: COMMIT` for production
    servedName: qwen3-coder
    aliases: [default, gpt-4o]  # for clients whose model is awkward to change
    maxLength: 262144
    cache: {hostPath: /var/cache/baton}
  engine:
    args:
      - --enable-auto-tool-choice
      - --tool-call-parser=qwen3_coder
      - --enable-scale-out  # makes failover of Messages and Responses streams cheaper
      - --enable-tokenizer-info-endpoint  # for lm-eval
    rdma:  # a long conversation's KV cache is gigabytes, which takes seconds over TCP
      resource: rdma/ib  # as `kubectl describe node` lists it
    kvOffload:  # a conversation that the GPUs had to evict is reloaded from CPU memory, not computed again
      memory: 128Gi  # for each engine, on top of its `memory` below
  # With two GPUs, an engine has room to keep many conversations in its prefix cache between their turns.
  prefill: {replicas: 2, tensorParallel: 2, maxBatchedTokens: 16384, cpu: 8, memory: 64Gi}
  decode: {replicas: 2, tensorParallel: 2, maxSequences: 64, cpu: 8, memory: 64Gi}
  objectives: {ttft: 5s, tpot: 30ms}  # prompts are long, and a turn waits for the whole reply
  router:
    replicas: 2
    queueTimeout: 10m  # a session that does not fit in the caches is paused for at most half of this
    keepAliveWhileQueued: true

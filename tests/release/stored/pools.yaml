apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: qwen-72b
spec:
  model:
    name: Qwen/Qwen2.5-72B-Instruct
    cache:
      claimName: model-cache
  prefill:
    tensorParallel: 4
  decode:
    tensorParallel: 4
  objectives:
    ttft: 2s
    tpot: 80ms
  autoscaling:
    minReplicas: 0
    maxReplicas: 8
    gpuBudget: 32
    idleTimeout: 30m
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smol
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    dtype: float32
    maxLength: 2048
  engine:
    args:
    - --block-size
    - '32'
    - --kv-cache-memory-bytes
    - '400000000'
    env:
    - name: OMP_NUM_THREADS
      value: '1'
    - name: VLLM_ENABLE_V1_MULTIPROCESSING
      value: '0'
    device: CPU
  prefill:
    maxSequences: 8
    maxBatchedTokens: 512
  decode:
    maxSequences: 8
    maxBatchedTokens: 512
  objectives:
    ttft: 10s
    tpot: 500ms
  router:
    disaggregate: always
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: embeddings
spec:
  model:
    name: Qwen/Qwen3-Embedding-0.6B
  topology: Aggregated
  replicas: 2
  engine:
    args:
    - --runner
    - pooling
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama-70b
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct
    tokenSecret:
      name: hugging-face
      key: token
    cache:
      claimName: model-cache
    kvCacheDtype: fp8
    maxLength: 131072
  replicas: 4
  ratio: '3:1'
  engine:
    startupTimeout: 1h
    rdma:
      resource: rdma/ib
  prefill:
    tensorParallel: 8
    maxBatchedTokens: 16384
    cpu: '32'
    memory: 256Gi
  decode:
    tensorParallel: 8
    maxSequences: 512
    cpu: '32'
    memory: 256Gi
  router:
    replicas: 2
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: deepseek
spec:
  model:
    name: deepseek-ai/DeepSeek-V3
    cache:
      claimName: model-cache
    maxLength: 65536
  engine:
    image: registry.example.com/baton-engine:0.32.0
    env:
    - name: NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME
      value: eth0
    - name: GLOO_SOCKET_IFNAME
      value: eth0
    - name: NCCL_SOCKET_IFNAME
      value: eth0
    startupTimeout: 2h
    rdma:
      resource: rdma/ib
      devices:
      - mlx5_0:1
      - mlx5_1:1
      - mlx5_2:1
      - mlx5_3:1
      - mlx5_4:1
      - mlx5_5:1
      - mlx5_6:1
      - mlx5_7:1
  prefill:
    nodes: 2
    dataParallel: 16
    expertParallel: true
    maxBatchedTokens: 8192
    cpu: '48'
    memory: 512Gi
    args:
    - --all2all-backend
    - deepep_high_throughput
  decode:
    nodes: 2
    dataParallel: 16
    expertParallel: true
    maxSequences: 128
    maxBatchedTokens: 256
    cpu: '48'
    memory: 512Gi
    args:
    - --all2all-backend
    - deepep_low_latency
  objectives:
    ttft: 5s
    tpot: 60ms
  router:
    disaggregate: always
    replicas: 2
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: simulated
spec:
  model:
    name: meta-llama/Llama-3.1-8B-Instruct
  replicas: 8
  ratio: '3:1'
  engine:
    args:
    - --profile
    - h200-llama-8b
    simulate: true
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-8B
    cache:
      hostPath: /var/cache/baton
    maxLength: 32768
  engine:
    args:
    - --reasoning-parser
    - qwen3
    - --enable-auto-tool-choice
    - --tool-call-parser
    - hermes
  prefill:
    replicas: 2
    cpu: '4'
    memory: 32Gi
  decode:
    replicas: 2
    cpu: '4'
    memory: 32Gi
  objectives:
    ttft: 2s
---
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smol
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    maxLength: 2048
  engine:
    args:
    - --enforce-eager
    - --kv-cache-memory-bytes
    - '400000000'
  prefill:
    gpuMemoryFraction: 0.3
  decode:
    gpuMemoryFraction: 0.3
  router:
    disaggregate: always

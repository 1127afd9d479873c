pool: sweep-pool.yaml
workload: {inputTokens: 2000, outputTokens: 4, requests: 4, concurrency: 2}
grid:
  prefill: {replicas: [1, 2]}

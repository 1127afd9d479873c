# How should four GPUs be split, and does splitting them pay at all?
#   baton sweep examples/sweep/sweep.yaml --on simulator
pool: pool.yaml
workload:
  outputTokens: 100-400
grid:
  - replicas: 4
    ratio: ["3:1", "1:1", "1:3"]
    workload: &loads
      inputTokens: [1000, 8000]
      concurrency: [4, 16, 64, 256]
  - topology: Aggregated
    replicas: 4
    workload: *loads

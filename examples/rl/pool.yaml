# The pool of loop.py: examples/cpu.yaml, with weights that change in place.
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
    updatable: true
  engine:
    device: CPU
    args: [--block-size, "32", --kv-cache-memory-bytes, "400000000"]
    env:
      - {name: OMP_NUM_THREADS, value: "1"}
      - {name: VLLM_ENABLE_V1_MULTIPROCESSING, value: "0"}
      - {name: TORCH_COMPILE_DISABLE, value: "1"}
  prefill: {maxSequences: 8, maxBatchedTokens: 512}
  decode: {maxSequences: 8, maxBatchedTokens: 512}
  objectives: {ttft: 10s, tpot: 500ms}
  router: {disaggregate: always}

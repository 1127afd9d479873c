# Held-out error of the fit: 3.9% on prefill and 3.9% on decode. Prompts were timed up to 16,384 tokens.
# The transfer speed and the start-up time are assumptions.
formatVersion: 1
name: h200-llama-8b
model: nvidia/Llama-3.1-8B-Instruct-FP8
gpus: 1
source: >-
  Llama-3.1-8B-FP8 on vLLM and one H200. Fitted to the planner data of ai-dynamo 1.6.1,
  by NVIDIA Corporation & Affiliates (Apache-2.0).
accuracy: >-
  These timings are fitted to a real H200's. Their TPOT is 1.4 to 3.0 times that of ten other runs of this model, which
  cannot all have computed their prompts. docs/accuracy.md has the comparison.
step:
  baseMs: 4.39
  prefillTokenMs: 0.0141
  prefillPairMs: 9.84e-7
  decodeRequestMs: 0.0385
  decodeContextMs: 2.93e-5
requestMs: 14.2
kvTokens: 945029
kvBytesPerToken: 131072
transferGigabytesPerSecond: 25
startup: 1m

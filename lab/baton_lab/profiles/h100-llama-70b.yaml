# Held-out error of the fit: 13.3% on prefill and 3.8% on decode.
# The KV capacity is an estimate. The transfer speed and the start-up time are assumptions.
formatVersion: 1
name: h100-llama-70b
model: meta-llama/Llama-2-70b-chat-hf
gpus: 4
source: >-
  Llama-2-70B on four H100. Fitted to the performance data of Mutinifni/splitwise-sim, by Pratyush Patel (MIT).
accuracy: These timings are fitted to real H100s'. No whole run of this model has been compared with the simulator.
step:
  baseMs: 28.5
  prefillTokenMs: 0.0866
  prefillPairMs: 6.25e-6
  decodeRequestMs: 0.246
  decodeContextMs: 1.49e-4
kvTokens: 490000
kvBytesPerToken: 327680
transferGigabytesPerSecond: 25
startup: 5m

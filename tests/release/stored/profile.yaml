formatVersion: 1
name: profile
model: tiny
gpus: 1
source: 'Fitted by `baton profile` to a file of timings. Held-out error: 13.3% on prefill (24 points) and 0.1% on decode (24 points).'
step:
  baseMs: 5.99
  prefillTokenMs: 0.0216
  prefillPairMs: 0.0
  decodeRequestMs: 0.0501
  decodeContextMs: 3e-05
requestMs: 9.84
kvTokens: 400000
kvBytesPerToken: 131072
transferGigabytesPerSecond: 25.0
maxSequences: 1024
maxBatchedTokens: 8192

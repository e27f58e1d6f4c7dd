# @package _global_
# What does the tuned decode GEMM gain over the native one? `servetune compare` answers it. The traffic is
# one GPU's share of a four-GPU run at concurrency 64.
defaults:
  - override /model: qwen3_8b

model:
  quantization: mxfp8
  random_weights: true
kv:
  dtype: fp8
engine:
  max_batch: 16
  prefill_chunk: 8192
workload:
  name: synthetic
  requests: 32
  concurrency: 16
  prompt_tokens: 8192
  max_tokens: 1024
compare:
  key: gemm.backend
  values: [native, auto]
  repeats: 3

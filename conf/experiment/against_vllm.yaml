# @package _global_
# Is our runtime faster than vLLM in FP8? `servetune bench engine` times both on all ten presets.
defaults:
  - override /model: qwen3_8b

model:
  quantization: fp8
  random_weights: true
engine:
  max_batch: 256
  prefill_chunk: 8192
bench:
  presets: all

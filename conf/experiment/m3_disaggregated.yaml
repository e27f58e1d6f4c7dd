# @package _global_
# m3_aggregated with a tensor-parallel context role on four more GPUs, which hands FP8 KV to attention-DP ranks.
defaults:
  - m3_aggregated
  - _self_

arm:
  name: disaggregated
draft:
  kv: unified
parallel:
  attention_dp: true
context:
  gpu: 4
  attention_dp: false
  page_size: 128
kv:
  dtype: fp8

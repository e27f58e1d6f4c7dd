# @package _global_
# Requests arrive in clumps, so the batch swings between empty and full. The rate suits an 8B model on an H100.
workload:
  name: synthetic
  path: null
  length_spread: 0.75
  requests: 192
  rate: 40
  burstiness: 0.1

# @package _global_
# A closed loop that keeps the batch nearly full, with requests of many lengths.
workload:
  name: synthetic
  path: null
  length_spread: 0.75
  requests: 192
  concurrency: 48

# @package _global_
# Requests of many lengths end at different steps, so decode batches come in many sizes.
workload:
  name: synthetic
  path: null
  length_spread: 0.75

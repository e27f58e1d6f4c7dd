# @package _global_
# Acceptance collapses, and the GQA head looks guilty. `measure` fails its gate, `diagnose` finds the
# cause, and `tune` steers clear of it. The defect is injected: a correct runtime does not have it.
fault: small_graph_draft_kv
draft:
  name: gqa
arm:
  name: disaggregated
workload:
  concurrency: 2
gates:
  min_acceptance_length: 2.5

# @package _global_
# Does the GQA head draft as well as the MHA head, on either arm? `servetune measure` runs all four.
gates:
  min_acceptance_length: 2.5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: aggregated,disaggregated
      draft: mha,gqa

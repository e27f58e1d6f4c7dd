# No option is chosen here, so a group adds nothing until a user names one. A saved config lists this
# file after its own values: a group that is named on top of it then wins, rather than being overwritten.
defaults:
  - model: null
  - draft: null
  - arm: null
  - backend: null
  - workload: null
  - experiment: null
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

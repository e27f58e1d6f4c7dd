defaults:
  - base
  - groups
  - _self_

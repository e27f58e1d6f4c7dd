# @package _global_
# MiniMax-M3 on four GPUs, with its GQA head in a KV pool of its own. The MXFP8 target is
# model=minimax_m3_mxfp8, and the MHA head draft.path=Inferact/MiniMax-M3-EAGLE3.
defaults:
  - override /model: minimax_m3_nvfp4

draft:
  path: Inferact/MiniMax-M3-EAGLE3-GQA
  kv: separate
parallel:
  tp: 4
  ep: 4
kv:
  page_size: 128

# Every key, with its default. docs/configuration.md explains them, and what each `auto` becomes.
format: 1
home: servetune-home
out: null
device: auto
seed: 0
fault: none

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: auto
  quantization: auto
  random_weights: false

draft:
  name: auto
  path: null
  length: 3
  kv: separate
  layer_ids: null

arm:
  name: aggregated

context:
  gpu: 0
  max_batch: 8
  prefill_chunk: 2048
  page_size: 16
  kv_pages: null

engine:
  max_batch: 64
  prefill_chunk: 2048

kv:
  dtype: auto
  page_size: 16
  pages: null
  memory_fraction: 0.9

graphs:
  batch_sizes: auto
  padding: true

gemm:
  backend: auto
  activations: bf16
  tiles: null

workload:
  name: auto
  path: null
  requests: auto
  concurrency: auto
  max_tokens: auto
  prompt_tokens: auto
  length_spread: 0.0
  temperature: 0.0
  top_p: 1.0
  ignore_eos: false
  chat_template: true
  warm_up: 2

probes:
  logit_requests: auto
  multiple_choice: null

gates:
  min_acceptance_length: null
  min_acceptance_rate: null
  min_gsm8k_accuracy: null
  min_choice_accuracy: null
  min_logit_agreement: null
  reference: null
  record: null
  tolerance: 0.01
  alpha: 0.02

search:
  trials: auto
  tile_trials: 32
  max_graphs: 8
  draft_lengths: [2, 3, 4, 5]
  confirm_repeats: auto
  timeout_s: null

diagnose:
  other_head: null

train:
  kv_heads: []
  prompts: null
  max_prompts: null
  samples: 3
  temperature: 0.8
  max_tokens: 512
  vocab_size: 8192
  unroll: 4
  epochs: 4
  batch_tokens: 12288
  learning_rate: 0.003
  timeout_s: null

# MiniMax-M3's two EAGLE3 heads, at TP4.
kv_size:
  kv_heads: [64, 4]
  head_dim: 128
  layers: 1
  tp: 4

worker:
  timeout_s: 300

ui:
  port: 5000

bench:
  rows: [1, 4, 16]
  # [N, K, count] of the 240 GEMMs in one decode step of MiniMax-M3 at TP1.
  shapes:
    - [9216, 6144, 60]  # qkv
    - [6144, 8192, 60]  # o
    - [24576, 6144, 3]  # dense gate and up
    - [6144, 12288, 3]  # dense down
    - [6144, 6144, 57]  # shared expert's gate and up
    - [6144, 3072, 57]  # shared expert's down

# servetune names and fills the run's folder itself.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false

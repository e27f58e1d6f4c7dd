# Every key, with its default. docs/configuration.md explains them, and what each `auto` becomes.
format: 1
home: servetune-home
out: null
device: auto
seed: 0

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: auto
  quantization: auto
  random_weights: false

draft:
  name: none

arm:
  name: aggregated

engine:
  max_batch: 64
  prefill_chunk: 2048

kv:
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

search:
  trials: auto
  tile_trials: 32
  max_graphs: 8
  confirm_repeats: auto
  timeout_s: null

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

# Every key, with its default. docs/configuration.md explains them, and what each `auto` becomes.
format: 2
home: servetune-home
out: null
device: auto
seed: 0
fault: none

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: null
  dtype: auto
  quantization: auto
  random_weights: false
  layers: null

draft:
  name: auto
  path: null
  revision: null
  length: 3
  schedule: null
  min_match: 2
  max_match: 8
  kv: separate
  layer_ids: null

arm:
  name: aggregated

backend:
  name: auto
  url: null
  metrics_url: null
  model: null
  version: null
  command: null
  flags: null
  args: {}
  env: {}
  base: auto
  start_timeout_s: 1800
  timeout_s: 300
  blocks: 8
  client_processes: null

parallel:
  tp: auto
  ep: 1
  attention_dp: false

context:
  gpu: 0
  tp: auto
  ep: auto
  attention_dp: auto
  max_batch: 8
  prefill_chunk: 2048
  page_size: 16
  kv_pages: null

engine:
  max_batch: 64
  prefill_chunk: 2048
  prefill_graphs: auto

kv:
  dtype: auto
  page_size: 16
  pages: null
  memory_fraction: 0.9
  prefix_cache: auto

graphs:
  batch_sizes: auto
  padding: true

gemm:
  backend: auto
  activations: bf16
  tiles: shipped

workload:
  name: auto
  path: null
  replay: auto
  requests: auto
  concurrency: auto
  rate: null
  burstiness: 1.0
  max_tokens: auto
  prompt_tokens: auto
  length_spread: 0.0
  shared_prefix: 0
  prefix_groups: 1
  hash_ids: auto
  hash_block: null
  turns: null
  think_time_s: 0.0
  temperature: 0.0
  top_p: 1.0
  ignore_eos: false
  row_sampling: auto
  chat_template: true
  warm_up: auto

goodput:
  ttft_ms: null
  tpot_ms: null
  latency_ms: null

capacity:
  attainment: 0.9
  demand: null
  width: 0.1
  max_requests: auto
  trial_requests: auto

cost:
  gpu_hour: null
  gpus: 1

probes:
  logit_requests: auto
  multiple_choice: null
  eval: null
  scorer: exact
  eval_max_tokens: 256

gates:
  min_acceptance_length: null
  min_acceptance_rate: null
  min_gsm8k_accuracy: null
  min_choice_accuracy: null
  min_eval_accuracy: null
  min_logit_agreement: null
  max_ttft_ms_p50: null
  max_ttft_ms_p99: null
  max_tpot_ms_p50: null
  max_tpot_ms_p99: null
  max_memory_gb: null
  max_graph_memory_mb: null
  max_capture_s: null
  max_failed_requests: 0
  max_throughput_drop: null
  max_latency_rise: null
  max_runs: 8
  reference: null
  record: null
  tolerance: 0.01
  alpha: 0.02

search:
  objective: auto
  space: {}
  only_space: false
  where: auto
  live: auto
  sampler: tpe
  trials: auto
  max_graphs: 8
  banned_sizes: []
  paddings: auto
  draft_lengths: [2, 3, 4, 5]
  max_batches: auto
  prefill_chunks: auto
  concurrencies: auto
  tile_sampler: model
  tile_trials: 32
  tile_designs: null
  prune: true
  finalists: auto
  confirm_repeats: auto
  timeout_s: null
  study: null
  storage: null

tracking:
  uri: null
  experiment: servetune
  series: null
  label: null

cluster:
  address: null
  workers: null
  device: null

compare:
  key: null
  values: []
  repeats: 5

export:
  from: null
  target: null
  version: null
  config: best

report:
  from: null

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
  holdout: 0.1
  checkpoint_s: 30
  timeout_s: null

# MiniMax-M3's two EAGLE3 heads, at TP4.
kv_size:
  kv_heads: [64, 4]
  head_dim: 128
  layers: 1
  tp: 4

worker:
  timeout_s: 300

serve:
  host: 127.0.0.1
  port: 8000
  name: null
  context: null
  max_queue: 1024
  max_body_mb: 16
  drain_s: 60

ui:
  port: 5000

bench:
  rows: [1, 4, 16, 32, 64, 128, 256]
  shapes: auto
  quantizations: auto
  batches: [1, 16, 64]
  decode_prompt: 256
  decode_outputs: [16, 272]
  mixed_requests: 128
  mixed_concurrency: 64
  mixed_prompt: 1024
  mixed_output: 256
  presets: []
  vllm: auto
  vllm_python: null

# servetune names and fills the run's folder itself.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false

"""One server's rows under `vllm bench serve`. Run it in vLLM's environment, once for each server.

usage: python serving_against_vllm.py folder MODEL_FOLDER PRESET
       python serving_against_vllm.py time MODEL_FOLDER URL [CLIENTS] [TOKENS_IN,TOKENS_OUT,SHARED]

`folder` writes a preset's config, such as that of Qwen/Qwen3-8B, with a tokenizer that has one word for each
token. Start each server on it with random weights, and both then tokenise and detokenise alike.
`time` runs greedy requests without and with a shared prefix, for each number of clients (1,64,256).
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

PRESETS = Path(__file__).parents[2] / "runtime/weights/presets.json"
FIGURES = ("output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms")


def folder(model, preset):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = AutoConfig.for_model(**json.loads(PRESETS.read_text())[preset], dtype="bfloat16")
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(model)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)


def bench_serve(**flags):
    """In this process, since importing vLLM takes longer than most rows."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.add_cli_args(parser := FlexibleArgumentParser())
    words = []
    for name, value in flags.items():
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
    with redirect_stdout(sys.stderr):
        return serve.main(parser.parse_args([*words, "--ignore-eos", "--disable-tqdm"]))


def time(model, url, clients="1,64,256", lengths="1024,256,2048"):
    tokens_in, tokens_out, shared = map(int, lengths.split(","))
    common = {"base_url": url, "model": model, "dataset_name": "random", "temperature": 0}
    common |= {"random_input_len": tokens_in}
    counts = [int(count) for count in clients.split(",")]
    bench_serve(**common, random_output_len=8, num_prompts=max(counts), seed=0)  # a warm-up
    print("| clients | shared prefix | output tokens/s | TTFT p50, ms | TTFT p99, ms | TPOT p50, ms |")
    print("|--:|--:|--:|--:|--:|--:|")
    # Each row has a seed of its own, so that none finds an earlier row's prompts in the cache.
    for seed, (count, prefix) in enumerate(((c, p) for c in counts for p in (0, shared)), 1):
        requests = max(2 * count, 4)
        row = {"max_concurrency": count, "num_prompts": requests, "random_prefix_len": prefix, "seed": seed}
        result = bench_serve(**common, **row, random_output_len=tokens_out)
        served = result["completed"], result["total_input_tokens"], result["total_output_tokens"]
        assert served == (requests, requests * (prefix + tokens_in), requests * tokens_out), served
        print(f"| {count} | {prefix} | {' | '.join(f'{result[name]:.1f}' for name in FIGURES)} |", flush=True)


if __name__ == "__main__":
    {"folder": folder, "time": time}[sys.argv[1]](*sys.argv[2:])

"""vLLM in one process, with whichever MXFP8 kernel its environment selects. Run it in vLLM's environment.

usage: [SERVETUNE_VLLM_GEMM=1] python gemm_in_vllm.py speed MODEL_FOLDER QUANTIZATION
       [SERVETUNE_VLLM_GEMM=1] python gemm_in_vllm.py logits MODEL_FOLDER FILE

`speed` takes random weights, and the workloads of `servetune bench engine`. `logits` takes the real ones,
quantised to MXFP8. Its first run writes FILE, and later runs are compared with that.
"""

import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the model can be asked which kernel it has

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

QUESTIONS = Path(__file__).parents[2] / "tuner/traffic/data/gsm8k/test.jsonl"


def kernels_of(llm):
    def names(model):
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        return sorted({type(method.kernel).__name__ for method in methods if hasattr(method, "kernel")})

    return llm.apply_model(names)[0]


def seconds(engine, requests, tokens_in, tokens_out, clients):
    rng, final = random.Random(0), RequestOutputKind.FINAL_ONLY
    waiting = [{"prompt_token_ids": rng.choices(range(1000, 30000), k=tokens_in)} for _ in range(requests)]
    running, start = 0, time.perf_counter()
    while waiting or running:
        while waiting and running < clients:
            sampling = SamplingParams(
                temperature=0, max_tokens=tokens_out, ignore_eos=True, detokenize=False, output_kind=final
            )
            engine.add_request(f"{start}/{len(waiting)}", waiting.pop(), sampling)
            running += 1
        running -= sum(output.finished for output in engine.step())
    return time.perf_counter() - start


def speed(folder, quantization):
    limits = {"max_model_len": 2048, "max_num_seqs": 64, "max_num_batched_tokens": 8192}
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        quantization=quantization,
        enable_prefix_caching=False,
        **limits,
    )
    engine, found = llm.llm_engine, {"quantization": quantization, "kernels": kernels_of(llm)}
    for batch in (1, 16, 64):
        seconds(engine, batch, 256, 16, batch)
        steps = (
            seconds(engine, batch, 256, 272, batch) - seconds(engine, batch, 256, 16, batch) for _ in range(3)
        )
        found[f"decode_ms_{batch}"] = round(statistics.median(steps) / 256 * 1e3, 3)
    return found | {"mixed_tok_s": round(128 * 256 / seconds(engine, 128, 1024, 256, 64))}


def logits(folder, file):
    """Each question with its published answer, in steps of 64 tokens: our kernel serves up to 256 rows."""
    limits = {
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
        "gpu_memory_utilization": 0.1,
    }
    llm = LLM(folder, quantization="mxfp8", enable_prefix_caching=False, **limits)
    texts = [" ".join(json.loads(line).values()) for line in QUESTIONS.read_text().splitlines()[:32]]
    outputs = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    ours = [
        (min(row, key=lambda other: row[other].rank), row[token].logprob)
        for output in outputs
        for token, row in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    if not Path(file).exists():
        Path(file).write_text(json.dumps(ours))
    pairs = list(zip(ours, json.loads(Path(file).read_text()), strict=True))
    return {
        "kernels": kernels_of(llm),
        "tokens": len(pairs),
        "top_1_agreement": round(statistics.mean(now[0] == then[0] for now, then in pairs), 4),
        "mean_logprob_difference": round(statistics.mean(abs(now[1] - then[1]) for now, then in pairs), 4),
    }


if __name__ == "__main__":
    print("RESULT", json.dumps({"speed": speed, "logits": logits}[sys.argv[1]](*sys.argv[2:])), flush=True)

"""How far an engine's FP8 logits lie from bf16's, on GSM8K's questions and their published answers.

usage: python fp8_accuracy.py transformers|ours|vllm MODEL_FOLDER FILE

`transformers` runs the model in bf16 and writes FILE. The engines quantise it on load, and are compared with
that. Run `vllm` in vLLM's environment.
"""

import json
import os
import statistics
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = Path(__file__).parents[2] / "tuner/traffic/data/gsm8k/test.jsonl"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_transformers(folder, texts):
    """For each position, the likeliest next token and the log-probability of the real one."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
    for tokens in texts:
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens], device=DEVICE)).logits[0, :-1].float().log_softmax(-1)
        actual = logprobs[range(len(logprobs)), tokens[1:]]
        yield from zip(logprobs.argmax(-1).tolist(), actual.tolist(), strict=True)


def by_ours(folder, texts):
    from servetune.runtime.engine.builder import build_engine
    from servetune.runtime.engine.spec import EngineSettings, EngineSpec, ModelSpec
    from servetune.runtime.scheduling.request import Request

    model = ModelSpec(folder, DEVICE, "bfloat16", "fp8")
    engine = build_engine(EngineSpec(model, EngineSettings(context=1024, max_batch=8, samples=False)))
    requests = [Request(tokens, 1, top_logprobs=1, scores_prompt=True) for tokens in texts]
    for request in requests:
        engine.submit(request)
    while not engine.idle:
        engine.step()
    return [(each.top[0][0], each.actual) for request in requests for each in request.prompt_logprobs]


def by_vllm(folder, texts):
    from vllm import LLM, SamplingParams

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # after DEVICE's check, a fork cannot start CUDA
    limits = {"max_model_len": 1024, "max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 29}
    llm = LLM(folder, quantization="fp8", gpu_memory_utilization=0.05, enable_prefix_caching=False, **limits)
    prompts = [{"prompt_token_ids": tokens} for tokens in texts]
    for output in llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False):
        for token, row in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True):
            yield min(row, key=lambda other: row[other].rank), row[token].logprob


def main(engine, folder, file):
    lines = QUESTIONS.read_text().splitlines()[:200]
    texts = AutoTokenizer.from_pretrained(folder)([" ".join(json.loads(line).values()) for line in lines])
    found = list(
        {"transformers": by_transformers, "ours": by_ours, "vllm": by_vllm}[engine](folder, texts.input_ids)
    )
    if engine == "transformers":
        Path(file).write_text(json.dumps(found))
        return
    pairs = list(zip(found, json.loads(Path(file).read_text()), strict=True))
    agreement = statistics.mean(fp8[0] == bf16[0] for fp8, bf16 in pairs)
    difference = statistics.mean(abs(fp8[1] - bf16[1]) for fp8, bf16 in pairs)
    print(f"RESULT {len(pairs)} tokens, top-1 agreement {agreement:.4f}, logprobs {difference:.4f} apart")


if __name__ == "__main__":
    main(*sys.argv[1:])

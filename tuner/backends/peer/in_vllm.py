"""Times passes on vLLM's own engine loop. It runs in vLLM's environment, and imports nothing of servetune.

Its arguments are a mark, with which each answer starts, and the settings. Each line of input is one pass.
"""

import json
import random
import sys
import time
from importlib import import_module
from typing import Any


def _save_shape(preset: dict[str, Any], folder: str) -> None:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = AutoConfig.for_model(**preset)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)


def _seconds(vllm: Any, engine: Any, wanted: dict[str, Any]) -> float:
    tokens = range(engine.model_config.get_vocab_size())
    prompts = [random.choices(tokens, k=wanted["prompt"]) for _ in range(wanted["requests"])]
    sampling = vllm.SamplingParams(
        temperature=wanted["temperature"],
        top_p=wanted["top_p"],
        max_tokens=wanted["output"],
        ignore_eos=True,
        detokenize=False,
        output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
    )
    running, produced, start = 0, 0, time.perf_counter()
    while prompts or running:
        while prompts and running < wanted["clients"]:
            engine.add_request(str(random.getrandbits(64)), {"prompt_token_ids": prompts.pop()}, sampling)
            running += 1
        ended = [output for output in engine.step() if output.finished]
        running -= len(ended)
        produced += sum(len(output.outputs[0].token_ids) for output in ended)
    if produced != wanted["requests"] * wanted["output"]:
        raise RuntimeError(f"vLLM produced {produced} tokens in {wanted}")
    return time.perf_counter() - start


def main(mark: str, settings: dict[str, Any]) -> None:
    vllm = import_module("vllm")
    if preset := settings.pop("preset"):
        _save_shape(preset, settings["model"])
    model = vllm.LLM(**settings)
    print(f"\n{mark}{vllm.__version__}", flush=True)
    for line in sys.stdin:
        print(f"\n{mark}{_seconds(vllm, model.llm_engine, json.loads(line))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))

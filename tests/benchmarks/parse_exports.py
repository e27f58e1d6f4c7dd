"""Hands exported files to an engine's own argument code, and prints what it made of them. It needs no GPU.

    ENGINE_ENVIRONMENT/bin/python tests/benchmarks/parse_exports.py EXPORT_FOLDER/vllm*.yaml

Both engines ask the device for a few facts while they settle their arguments. An H100's answers stand in.
"""

import os
import sys
from pathlib import Path

import yaml

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}


def parse_vllm(file):
    sys.path.append(str(Path(__file__).parents[1] / "support/vllm_on_cpu"))
    import h100
    import vllm.platforms

    vllm.platforms._current_platform = h100.H100()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    registry._run_in_subprocess = lambda inspect: inspect()  # another process would lack the stand-ins
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", "--config", file])
    serve.validate(arguments)
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    graphs, drafts, ranks = config.compilation_config, config.speculative_config, config.parallel_config
    return {
        "graph mode": graphs.cudagraph_mode.name,
        "decode requests": getattr(graphs, "decode_cudagraph_capture_request_sizes", None),
        "tokens": getattr(graphs, "prefill_cudagraph_capture_token_sizes", None)
        or graphs.cudagraph_capture_sizes,
        "drafts": drafts and (drafts.method, drafts.num_speculative_tokens),
        "prefix caching": config.cache_config.enable_prefix_caching,
        "KV": config.cache_config.cache_dtype,
        "quantization": config.model_config.quantization,
        "limits": (config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens),
        "tp, dp": (ranks.tensor_parallel_size, ranks.data_parallel_size),
        "role": config.kv_transfer_config and config.kv_transfer_config.kv_role,
    }


def parse_sglang(file):
    from sglang.srt.model_executor import cuda_graph_config
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.speculative.adaptive_spec_params import AdaptiveSpeculativeParams

    cuda_graph_config.default_prefill_backend = lambda: cuda_graph_config.Backend.BREAKABLE  # as on CUDA

    schedule = Path(file).with_name("sglang-schedule.json")
    scheduling = ["--speculative-adaptive-config", str(schedule)] if schedule.exists() else []
    arguments = prepare_server_args(["--config", file, "--device", "cuda", *scheduling])
    arguments.resolve_once()
    arguments.check_server_args()
    settled = arguments.resolved_dict()
    # The file's keys as SGLang settled them: it may overrule one.
    given = {key.replace("-", "_"): value for key, value in yaml.safe_load(Path(file).read_text()).items()}
    overruled = {key: settled.get(key) for key, value in given.items() if settled.get(key) != value}
    found = {"graphs": settled["cuda_graph_config"], "overruled": overruled}
    if scheduling:
        steps = AdaptiveSpeculativeParams(settled["speculative_num_steps"], str(schedule))
        batches = range(1, settled["max_running_requests"] + 1)
        found["drafts by batch"] = [steps.get_steps_for_batch(batch) for batch in batches]
    return found


if __name__ == "__main__":
    for file in sys.argv[1:]:
        print(file, (parse_vllm if Path(file).name.startswith("vllm") else parse_sglang)(file), flush=True)

"""The commands. Each is a module of servetune.tuner.commands, with a function `run(invocation)`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    module: str
    summary: str
    keys: Mapping[str, str]  # for its help: the main keys and groups, with their meanings
    example: str  # its arguments
    needs: str = ""  # the arguments that it cannot do without
    is_tracked: bool = True  # it makes an MLflow run, and so does a sweep of it
    resumes: bool = False  # it may write to its earlier `out` again
    serves: bool = False  # it runs until it is stopped, and uses only the keys that say what is served
    writes_to: str | None = "out"  # the key of its folder, unless `out` is typed; None if it has none
    fixes: Mapping[str, object] = field(default_factory=dict)  # by key, whatever a config file says


_OUT = {"out": "The folder for its files; by default a new one in home/runs"}
_MODEL = {"model": "A preset, such as qwen3_8b", "model.path": "The model's hub id or folder"}
_DRAFT = {
    "draft": "none, ngram, or the head mha or gqa",
    "draft.path": "Another EAGLE3 head's hub id or folder",
}
_GOODPUT = {
    "goodput.ttft_ms": "The most TTFT that a good request has",
    "goodput.tpot_ms": "The most TPOT that a good request has",
}
_SERVING = {
    **_MODEL,
    "model.quantization": "none, fp8, mxfp8 or nvfp4",
    **_DRAFT,
    "workload": "gsm8k, mt_bench, edits or synthetic",
    "workload.path": "A file of your prompts, conversations or trace",
    "workload.concurrency": "The number of clients",
    "workload.rate": "Arrivals per second, in place of a fixed number of clients",
    "backend": "builtin, servetune, vllm, sglang, trtllm or openai",
    "backend.url": "The address of a running server",
    **_OUT,
}

COMMANDS = {
    "tune": Command(
        "tune",
        "Search tiles, graph list and serving knobs; confirm the winner; write best.yaml",
        {
            "search.objective": "throughput, goodput, capacity or pareto",
            "search.trials": "How many settings to try",
            "search.timeout_s": "No trial starts after this many seconds",
            "search.study": "A name under which the study resumes and can be extended",
            **_GOODPUT,
            "gates.max_memory_gb": "A limit that the winner must keep, as is every other gate",
            **_SERVING,
        },
        "workload.rate=20 goodput.ttft_ms=200 search.study=chat",
        resumes=True,
    ),
    "measure": Command(
        "measure",
        "Run one configuration; with -m, sweep over several",
        {
            **_SERVING,
            "probes.eval": "A file of your own prompts and answers to score",
            "gates.reference": "The folder of a finished run to test this one against",
            "gates.record": "A folder that receives this run as a reference",
            "gates.max_throughput_drop": "The fraction by which it may be slower than the reference",
            "tracking.series": "The name of a recurring run, for `trend`",
        },
        "-m workload.concurrency=1,8 out=sweep",
    ),
    "capacity": Command(
        "capacity",
        "Find the highest arrival rate that keeps your latency limits, with replicas and cost",
        {
            **_GOODPUT,
            "capacity.attainment": "The share of requests that must be good",
            "capacity.demand": "The requests a second to count replicas for",
            "capacity.max_requests": "How many requests the search may spend",
            "cost.gpu_hour": "The price of one GPU for an hour",
            "cost.gpus": "The GPUs of the server at backend.url",
            **{key: meaning for key, meaning in _SERVING.items() if key != "workload.concurrency"},
            "workload.rate": "The first rate to try",
        },
        "goodput.ttft_ms=300 goodput.tpot_ms=20 capacity.demand=500 cost.gpu_hour=2.5",
        needs="goodput.ttft_ms=MS",
        resumes=True,
        fixes={"search.objective": "capacity", "search.where": "engine", "search.concurrencies": "auto"},
    ),
    "compare": Command(
        "compare",
        "Measure values of one variable in turns, and report the differences",
        {
            "compare.key": "The key or group to vary",
            "compare.values": "Its values; each later one is compared with the first",
            "compare.repeats": "How many times each value runs",
            **_SERVING,
        },
        "compare.key=draft compare.values=[mha,gqa]",
        needs="compare.key=KEY compare.values=[A,B]",
    ),
    "diagnose": Command(
        "diagnose",
        "Find the variable behind a drop in acceptance",
        {
            "diagnose.other_head": "The head to swap in",
            "gates.reference": "The folder of a healthy run; without one, a control is measured",
            **_SERVING,
        },
        "experiment=collapse",
    ),
    "serve": Command(
        "serve",
        "Serve a config or a best.yaml over OpenAI's HTTP interface",
        {
            **_MODEL,
            **_DRAFT,
            "serve.host": "The address to listen on; SERVETUNE_API_KEY sets the key that clients need",
            "serve.port": "The port; 0 takes a free one",
            "serve.name": "The name that clients give the model",
            "serve.context": "The most tokens in a request, prompt and output together",
            "serve.max_queue": "How many requests may wait beyond a full batch",
            "kv.prefix_cache": "false turns the prefix cache off",
        },
        "model=qwen3_8b serve.context=8192 serve.port=8001",
        is_tracked=False,
        serves=True,
        writes_to=None,
    ),
    "export": Command(
        "export",
        "Write a run's config for servetune, vLLM, SGLang or TensorRT-LLM, with a launcher",
        {
            "export.from": "The folder of a finished run",
            "export.target": "servetune, vllm, sglang or trtllm",
            "export.version": "That engine's release; by default the newest known",
            "export.config": "best, a point of the front such as pareto-2, or a side such as side-1",
            **_OUT,
        },
        "export.from=RUN_FOLDER export.target=vllm export.version=0.35.0",
        needs="export.from=RUN_FOLDER export.target=ENGINE",
        is_tracked=False,
    ),
    "report": Command(
        "report",
        "Write the HTML report of a run or a sweep again",
        {
            "report.from": "The folder of a run or a sweep",
            "out": "Another folder for the report; by default it goes to that one",
        },
        "report.from=RUN_FOLDER",
        needs="report.from=RUN_FOLDER",
        is_tracked=False,
        writes_to="report.from",
    ),
    "trend": Command(
        "trend",
        "Show a series of runs over time: where it shifted or drifts, and what differed",
        {
            "tracking.series": "The name that its runs were given",
            "home": "The folder that they were made in",
            "search.storage": "The PostgreSQL database that they were made with, if any",
            **_OUT,
        },
        "tracking.series=nightly",
        needs="tracking.series=NAME",
        is_tracked=False,
    ),
    "train-draft": Command(
        "train_draft",
        "Train an EAGLE3 head for a target",
        {
            **_MODEL,
            "train.kv_heads": "Numbers of KV heads; one draft head is trained for each",
            "train.prompts": "A file of prompts; by default GSM8K's training questions",
            "train.max_prompts": "How many of them to use",
            "train.holdout": "The share of them that is kept for measuring acceptance",
            "train.epochs": "Passes over the target's answers",
            "train.timeout_s": "Squeezes the schedule into this many seconds",
            **_OUT,
        },
        "model.path=/models/mine train.prompts=prompts.jsonl out=heads",
    ),
    "export-draft": Command(
        "export_draft",
        "Write a bundled head as a full checkpoint",
        {**_DRAFT, **_MODEL, **_OUT},
        "draft=gqa out=full",
        is_tracked=False,
    ),
    "kv-size": Command(
        "kv_size",
        "KV bytes per token on each rank, by head count",
        {
            "kv_size.kv_heads": "The numbers of KV heads to list",
            "kv_size.head_dim": "The size of a head",
            "kv_size.layers": "The number of layers",
            "kv_size.tp": "The number of ranks",
        },
        "kv_size.kv_heads=[8] kv_size.layers=36 kv_size.tp=2",
        is_tracked=False,
        writes_to=None,
    ),
    "bench gemm": Command(
        "bench_gemm",
        "Time the MXFP8 GEMM beside cuBLAS and Marlin (needs a GPU)",
        {
            "bench.shapes": "minimax_m3_tp1, minimax_m3_tp4, model, or a list of [N,K,count]",
            "bench.rows": "The values of M",
            "search.tile_trials": "The mean number of tiles to time for each shape",
            **_OUT,
        },
        "bench.shapes=minimax_m3_tp4 bench.rows=[1,16,64]",
    ),
    "bench engine": Command(
        "bench_engine",
        "Time decode steps and mixed workloads, beside vLLM",
        {
            **_MODEL,
            "bench.quantizations": "The weight formats to run",
            "bench.batches": "The batch sizes at which a decode step is timed",
            "bench.mixed_requests": "The mixed workload's number of requests",
            "bench.mixed_concurrency": "Its number of clients",
            "bench.presets": "More cases: all, or a list such as [decode_256,prefill]",
            "bench.vllm_python": "A Python that has vLLM, which then runs the same cases",
            **_OUT,
        },
        "model=qwen3_8b model.random_weights=true bench.batches=[1,16]",
    ),
    "ui": Command(
        "ui",
        "Start the MLflow UI on loopback",
        {
            "home": "The folder whose runs it shows",
            "ui.port": "Its port on 127.0.0.1",
            "tracking.experiment": "The experiment that the printed address opens",
        },
        "ui.port=5001",
        is_tracked=False,
        writes_to=None,
    ),
    "sync": Command(
        "sync",
        "Send MLflow the runs that it missed while it was down",
        {
            "tracking.uri": "The server that the runs were meant for",
            "home": "The folder that they were made in",
            "search.storage": "The PostgreSQL database that they were made with, if any",
        },
        "tracking.uri=http://HOST:5000",
        is_tracked=False,
        writes_to=None,
    ),
}


def command_in(words: Sequence[str]) -> str | None:
    """The one that they start with."""
    return next((name for name in COMMANDS if list(words[: len(name.split())]) == name.split()), None)

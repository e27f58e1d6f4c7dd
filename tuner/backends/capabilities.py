"""What each kind of backend that servetune ships can do."""

from dataclasses import replace

from servetune.tuner.config.capabilities import Capabilities


def _unused(reason: str, *names: str) -> dict[str, str]:
    return {f"backend.{name}": reason for name in names}


OUR_RUNTIME = Capabilities(
    varies=("*",),
    varies_live=("*",),
    counts_drafts=True,
    times_graphs=True,
    measures_memory=True,
    gives_logits=True,
    runs_our_runtime=True,
    takes_our_config=True,
    unused_keys=_unused(
        "it needs backend=vllm, sglang, trtllm or servetune",
        "url",
        "metrics_url",
        "model",
        "version",
        "command",
        *("flags", "args", "env", "client_processes"),
    ),
)

# It is started from the export of a trial's config. Which limits change live, only a started one can tell.
STARTED_SERVER = Capabilities(
    varies=tuple(
        f"{section}.*"
        for section in ("model", "draft", "backend", "parallel", "engine", "kv", "graphs", "workload")
    ),
    counts_drafts=True,
    compiles_while_serving=True,
    starts_servers=True,
    shortlisted_on="builtin",
    unused_keys=_unused("it describes a server at backend.url", "metrics_url", "model"),
    auto_values={"search.confirm_repeats": 4},  # fewer than on a GPU of ours, since each takes a start
)

OUR_STARTED_SERVER = replace(
    STARTED_SERVER,
    varies=(*STARTED_SERVER.varies, "arm.*", "context.*", "gemm.*"),
    takes_our_config=True,
    unused_keys={
        **STARTED_SERVER.unused_keys,
        **_unused("servetune's own server takes this config's keys, such as engine.max_batch", "args"),
    },
)

RUNNING_SERVER = Capabilities(
    varies=("workload.*", "backend.*"),
    varies_live=("workload.*", "backend.*"),
    serves_the_config=False,
    counts_drafts=True,
    compiles_while_serving=True,
    needs_url=True,
    unused_keys=_unused(
        "the server at backend.url is running already", "version", "command", "flags", "args", "env"
    ),
    auto_values={"search.confirm_repeats": 4, "search.objective": "pareto"},
)

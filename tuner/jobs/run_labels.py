"""What a run is called in MLflow, and which keys it shows there."""

from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from servetune.tuner.config.schema import Config

_OWN_SECTION = {
    **{"tune": "search", "compare": "compare", "diagnose": "diagnose"},
    **{"train-draft": "train", "bench gemm": "bench", "bench engine": "bench"},
}
_LONGEST_NAME = 200


class SweepMember(NamedTuple):
    parent: str | None  # the key of the sweep's run
    label: str  # the overrides that set this job apart


sweep_member: ContextVar[SweepMember | None] = ContextVar("sweep_member", default=None)


def run_name(command: str, config: Config, member: SweepMember | None = None) -> str:
    if member and member.label:
        return member.label[:_LONGEST_NAME]
    model, draft, workload = Path(config.model.path).name, config.draft, config.workload
    if command == "bench gemm":
        return f"{command} {config.bench.shapes if isinstance(config.bench.shapes, str) else 'listed shapes'}"
    if command in ("bench engine", "train-draft"):
        return f"{command} {model}"
    ranks = config.parallel
    parts = (
        model,
        config.backend.is_external and config.backend.name,
        config.model.quantization != "none" and config.model.quantization,
        ranks.tp > 1 and f"tp{ranks.tp} ep{ranks.ep}{' dp' * ranks.attention_dp}",
        config.model.layers and f"{config.model.layers} layers",
        draft.tokens and f"{Path(draft.path or draft.name).name} x{draft.length}",
        config.arm.name != "aggregated" and config.arm.name,
        workload.path.name if workload.path else workload.name,
    )
    subject = f" {config.compare.key}" if command == "compare" else ""
    return f"{command}{subject}: {', '.join(str(part) for part in parts if part)}"[:_LONGEST_NAME]


def run_params(config: Config, command: str | None = None) -> dict[str, Any]:
    """Only what bears on the figures, so that the compare view's differences are the real ones."""
    unused = {"format", "home", "out", "worker", "search", *["context"] * (config.arm.name == "aggregated")}
    params = {key: value for key, value in config.of_a_trial().items() if key not in unused}
    own = _OWN_SECTION.get(command or "")
    return params | ({own: getattr(config, own).model_dump(mode="json")} if own else {})

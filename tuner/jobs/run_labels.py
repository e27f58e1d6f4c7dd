"""What a run is called in MLflow, and which keys it shows there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from servetune.tuner.backends.table import capabilities_of
from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import Config


def serving_label(*configs: Config) -> str:
    """What they all have in common."""
    first, *others = map(_label_parts, configs)
    return ", ".join(part for part in first if all(part in other for other in others))


def _label_parts(config: Config) -> list[str]:
    ranks, draft, workload = config.parallel, config.draft, config.workload
    parts = (
        Path(config.model.path).name,
        not capabilities_of(config.backend).runs_our_runtime and config.backend.name,
        config.model.quantization != "none" and config.model.quantization,
        ranks.tp > 1 and f"tp{ranks.tp} ep{ranks.ep}{' dp' if ranks.attention_dp else ''}",
        config.model.layers and f"{config.model.layers} layers",
        draft.tokens and f"{Path(draft.path or draft.name).name} x{draft.shown_length}",
        config.arm.name != "aggregated" and config.arm.name,
        workload.path.name if workload.path else workload.name,
    )
    return [str(part) for part in parts if part]


def run_params(config: Config, own_section: str | None = None) -> dict[str, Any]:
    """Only what bears on the figures, so that the compare view's differences are the real ones."""
    if own_section == "compare":  # its config is only the first side's; `shared_params` follow
        return {own_section: config.plain()[own_section]}
    unused = {"format", "home", "out", "worker", "search"}
    if config.arm.name == "aggregated":
        unused.add("context")
    if not config.seeks_capacity:
        unused |= {"capacity", "cost"}
    params = {key: value for key, value in config.of_a_trial().items() if key not in unused}
    return params | ({own_section: config.plain()[own_section]} if own_section else {})


def shared_params(configs: Sequence[Config]) -> dict[str, Any]:
    first, *others = (flatten(run_params(config)) for config in configs)
    return {key: value for key, value in first.items() if all((key, value) in o.items() for o in others)}

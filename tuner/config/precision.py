"""The settings that change what a model computes, and so its answers."""

from typing import Any

from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import Config
from servetune.tuner.config.space import PRECISION_KEYS, is_a_precision_flag


def precision_of(config: Config) -> dict[str, Any]:
    """By key."""
    flags = flatten(config.backend.args, "backend.args.")
    return {key: config.value_of(key) for key in PRECISION_KEYS} | {
        key: value for key, value in flags.items() if is_a_precision_flag(key)
    }


def has_an_accuracy_gate(config: Config) -> bool:
    """A floor of 0 cannot fail, and a reference tests only answers that are known."""
    gates = config.gates
    floors = (
        gates.min_eval_accuracy,
        gates.min_logit_agreement,
        gates.min_gsm8k_accuracy,
        gates.min_choice_accuracy,
    )
    return any(floors) or bool(gates.reference and (config.probes.eval or config.workload.name == "gsm8k"))

"""What a head's config.json says that needs no torch to read."""

from collections.abc import Mapping, Sequence
from typing import Any

from servetune.runtime.base.notices import RunWarning

# Marks a head whose matrices are int8 with a scale for each row, and whose lm_head is the target's rows.
COMPACT_KEY, COMPACT_FORMAT = "servetune_compact_format", 1
_TAPS_KEY, _NESTED_KEY = "eagle_aux_hidden_state_layer_ids", "eagle_config"
NORM_FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")


def settings_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """From the top and the nested object. vLLM takes a missing norm_before_residual as true in one layout."""
    implied = {"norm_before_residual": "speculators_model_type" in stored}
    own = {key: value for key, value in stored.items() if value is not None}
    return implied | (stored.get(_NESTED_KEY) or {}) | own


def norms_of(stored: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(flag for flag in NORM_FLAGS if settings_of(stored).get(flag))


def default_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def declared_taps(stored: Mapping[str, Any]) -> list[int] | None:
    """The target layers whose input the head reads. The nested ids count layer outputs."""
    nested = (stored.get(_NESTED_KEY) or {}).get(_TAPS_KEY)
    return stored.get(_TAPS_KEY) or ([index + 1 for index in nested] if nested else None)


def with_taps(stored: Mapping[str, Any], taps: Sequence[int]) -> dict[str, Any]:
    """In both places: vLLM reads the first, and SGLang the nested one."""
    nested = {**(stored.get(_NESTED_KEY) or {}), _TAPS_KEY: [index - 1 for index in taps]}
    return {**stored, _TAPS_KEY: list(taps), _NESTED_KEY: nested}


def head_context_warning(longest_request: int, limit: int) -> RunWarning:
    return RunWarning(
        "head_context",
        f"Requests reach {longest_request} tokens, and the draft head's max_position_embeddings is {limit}. "
        "Acceptance may fall past that position. Use a head that was trained on longer contexts.",
    )

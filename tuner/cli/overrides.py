"""Paths, names and URLs as people type them. Hydra refuses `~/x` and `run(1)`, and reads `007` as 7."""

from servetune.tuner.base.secrets import WORDS_KEYS
from servetune.tuner.base.text import quoted
from servetune.tuner.base.urls import URL_KEYS
from servetune.tuner.config.tree import OPEN_SECTIONS

_TEXT_KEYS = (
    *("home", "out", "model.path", "draft.path", "workload.path", "gemm.tiles", "probes.multiple_choice"),
    *("model.revision", "draft.revision", "tracking.series", "tracking.label"),
    *("gates.reference", "gates.record", "diagnose.other_head", "train.prompts"),
    *("export.from", "export.version", "report.from", "backend.url", "backend.metrics_url"),
    *("backend.model", "backend.version", *WORDS_KEYS),
    *("serve.host", "serve.name", "search.study", "tracking.experiment", "cluster.device", *URL_KEYS),
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote_paths(override: str, sweeping: bool) -> str:
    """In a sweep, commas part the values, unless the user has quoted them."""
    head, _, value = override.partition("=")
    if key_of(override).startswith(OPEN_SECTIONS) and not head.startswith("~"):  # whether it is there or not
        return f"++{override.lstrip('+')}"
    if key_of(override) not in _TEXT_KEYS or value[:1] in ("", "'", '"'):
        return override
    paths = value.split(",") if sweeping and key_of(override) not in (*URL_KEYS, *WORDS_KEYS) else [value]
    return f"{head}=" + ",".join(path if path == "null" else quoted(path) for path in paths)

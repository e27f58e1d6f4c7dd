"""Config-driven experiments and autotuning for LLM serving.

The command line, the files it writes, the names in `__all__` and `servetune.ops` are the public interface.
All else is private.
"""

from importlib import import_module

__version__ = "0.1.0"
__all__ = ["BadInput", "Run", "RunFailed", "load", "run"]

# They load on first use, since `servetune.ops` and the vLLM plugin must import without the tuner's libraries.
_MODULES = {
    "BadInput": "runtime.base.errors",
    "Run": "tuner.api.runs",
    "RunFailed": "tuner.trials.failure",
    "load": "tuner.api.runs",
    "run": "tuner.api.running",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

from servetune.runtime.base.errors import BadInput
from servetune.tuner.api.running import run
from servetune.tuner.api.runs import Run, load
from servetune.tuner.trials.failure import RunFailed

__version__: str
__all__ = ["BadInput", "Run", "RunFailed", "load", "run"]

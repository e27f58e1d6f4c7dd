"""Our own runtime, in a worker that stays warm between trials and is replaced after a fault."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import Backend, BackendRequest
from servetune.tuner.backends.capabilities import OUR_RUNTIME
from servetune.tuner.backends.pool import Pool
from servetune.tuner.base.console import say
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig
from servetune.tuner.processes.calls import Call, call_of
from servetune.tuner.processes.services import DeviceService, ServingService, TextService, TrainingService
from servetune.tuner.processes.worker import Worker, WorkerFault, WorkerGone, WorkerHandle, WorkerLost
from servetune.tuner.trials.failure import Failure, RunFailed
from servetune.tuner.trials.measurement import Environment, Measurement
from servetune.tuner.trials.timings import SizeCost
from servetune.tuner.trials.trial import Checkpoint, Loaded, Progress, Trial

_MOST_LOSSES = 3

_Answer = TypeVar("_Answer")


class BuiltinBackend(Backend):
    capabilities = OUR_RUNTIME

    def __init__(self, worker: WorkerHandle, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._set_up_steps: list[Callable[[], object]] = []  # a replacement worker takes them again
        self._loads: list[Call[Any]] = []  # and these after them
        self._weights: set[object] = set()  # that those hold

    def claim_device(self, wanted: str) -> Environment:
        claim = call_of(DeviceService.claim, wanted)
        self.environment = self.ask(claim)

        def claim_again() -> None:
            found = self._worker.call(claim)
            if found != self.environment:
                raise WorkerGone(
                    f"a worker on {self.environment.device} was replaced by an unlike one, on {found.device}"
                )

        self._set_up_steps.append(claim_again)
        return self.environment

    def lock_gpus(self, config: Config) -> None:
        def lock() -> None:
            ids = self._worker.call(call_of(DeviceService.gpu_ids))
            self._worker.lock_gpus([gpu for index, gpu in enumerate(ids) if index in config.gpus])

        if config.device == "cuda":
            self._on_a_ready_worker(lock)
            self._set_up_steps.append(lock)

    def checkpoint(self, model: ModelConfig) -> Checkpoint:
        return self.ask(call_of(TextService.checkpoint, model))

    def head_commit(self, draft: DraftConfig) -> str | None:
        return self.ask(call_of(TextService.head_commit, draft))

    def load(self, config: Config) -> Loaded:
        self.lock_gpus(config)
        loaded = self.set_up(call_of(ServingService.load, config))
        self._weights.add(_weights_of(config))
        return loaded

    def load_alone(self, config: Config) -> Loaded:
        if self._weights - {_weights_of(config)}:
            self.unload()
        return self.load_once(config)

    def measure(
        self, trial: Trial, progress: Progress, give_up_after_s: float = math.inf
    ) -> Measurement | Failure:
        return self.attempt(call_of(ServingService.measure, trial, give_up_after_s), progress)

    def size_costs(self, trial: Trial, progress: Progress) -> dict[int, SizeCost] | Failure:
        return self.attempt(call_of(ServingService.size_costs, trial), progress)

    def texts(self, model: ModelConfig, measurement: Measurement) -> Sequence[str | None]:
        outputs = [request.output_token_ids for request in measurement.requests]
        texts = self.ask(call_of(TextService.decode, model, outputs))
        return texts or [None] * len(outputs)

    def unload(self) -> None:
        """Only a new process gives all memory back."""
        super().unload()
        self._loads.clear()
        self._weights.clear()
        self._worker.stop()

    def close(self) -> None:
        self._worker.close()

    def ask(self, call: Call[_Answer]) -> _Answer:
        """With no deadline, since a download may take any time. A fault ends the run."""
        return self._on_a_ready_worker(partial(self._worker.call, call))

    def set_up(self, call: Call[_Answer]) -> _Answer:
        """As `ask`. A replacement worker gets the call too, so that no deadline has to allow for it."""
        answer = self.ask(call)
        self._loads.append(call)
        return answer

    def attempt(self, call: Call[_Answer], progress: Progress | None = None) -> _Answer | Failure:
        """Under worker.timeout_s. A fault costs only this call."""

        def work() -> _Answer | Failure:
            try:
                return self._worker.call(call, self._timeout_s, progress)
            except (WorkerFault, BadInput) as fault:  # the user's own config was checked at load
                return Failure(str(fault))

        return self._on_a_ready_worker(work)

    def _on_a_ready_worker(self, work: Callable[[], _Answer]) -> _Answer:
        for _ in range(_MOST_LOSSES):
            try:
                if not self._worker.running:
                    for step in self._set_up_steps:
                        step()
                    for load in self._loads:
                        self._worker.call(load)
                return work()
            except WorkerFault as fault:
                raise RunFailed(str(fault)) from None
            except WorkerLost as lost:
                cause = str(lost)
                say("A worker was lost. Its work goes to a new one.", "yellow")
        raise WorkerGone(f"a worker was lost {_MOST_LOSSES} times in a row: {cause}")


def _weights_of(config: Config) -> object:
    return config.model, tuple(config.placements)


@contextmanager
def open_local(request: BackendRequest) -> Iterator[Pool[BuiltinBackend]]:
    config = request.config
    with closing(BuiltinBackend(Worker(config.kernel_cache), config.worker.timeout_s)) as backend:
        backend.claim_device(request.device)
        yield Pool([backend])


def expand_head(config: Config, folder: Path) -> None:
    """Writes a compact head in full. That takes the target's weights, and no GPU."""
    unquantized = config.changed({"device": "cpu", "model.dtype": "bfloat16", "model.quantization": "none"})
    with closing(BuiltinBackend(Worker(config.kernel_cache), config.worker.timeout_s)) as backend:
        backend.ask(call_of(TrainingService.expand_head, unquantized, folder))

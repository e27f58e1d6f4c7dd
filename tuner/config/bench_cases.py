"""What `bench engine` times. Every engine runs the same passes, and its figures come from the same sums."""

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Pass:
    """Requests of random tokens, from clients that each send their next when their last has ended."""

    requests: int
    prompt: int
    output: int
    clients: int
    temperature: float = 0.0
    top_p: float = 1.0


@dataclass(frozen=True)
class Case:
    timed: Pass
    fewer_outputs: int | None = None  # for a decode step: those of a second pass, whose time is subtracted

    @property
    def is_a_step(self) -> bool:
        return self.fewer_outputs is not None

    @property
    def title(self) -> str:
        timed = self.timed
        sampled = f", temperature {timed.temperature:g}, top-p {timed.top_p:g}" if timed.temperature else ""
        if self.is_a_step:
            return f"ms per decode step, batch {timed.clients} after {timed.prompt:,} tokens{sampled}"
        lengths = f"{timed.prompt:,} in and {timed.output:,} out"
        return f"output tokens/s, {lengths}, {timed.clients} at a time{sampled}"

    def figure(self, seconds: Callable[[Pass], float]) -> float:
        """Milliseconds for a step, or else output tokens a second."""
        if self.fewer_outputs is None:
            return self.timed.requests * self.timed.output / seconds(self.timed)
        short = replace(self.timed, output=self.fewer_outputs)
        seconds(short)  # a warm-up
        more, fewer = seconds(self.timed), seconds(short)
        if more <= fewer:
            raise RuntimeError(
                f"{self.timed.output} tokens took no longer than {short.output}, "
                "so the step's time is lost in noise"
            )
        return 1e3 * (more - fewer) / (self.timed.output - short.output)


def _step(batch: int, prompt: int = 256, temperature: float = 0.0, top_p: float = 1.0) -> Case:
    return Case(Pass(batch, prompt, 272, batch, temperature, top_p), fewer_outputs=16)


PRESETS = {
    **{f"decode_{batch}": _step(batch) for batch in (1, 16, 64, 256)},
    "decode_long": _step(8, prompt=16_000),
    **{f"sampled_{batch}": _step(batch, temperature=0.7, top_p=0.9) for batch in (1, 64)},
    "mixed_64": Case(Pass(128, 1024, 256, 64)),
    "mixed_256": Case(Pass(256, 1024, 256, 256)),
    "prefill": Case(Pass(32, 8192, 16, 8)),
}

"""What a study for capacity is worth, in GPUs and money."""

from collections.abc import Iterator

from servetune.dashboards.base.numbers import counted
from servetune.dashboards.sections.capacity import answer, money, rate_text
from servetune.tuner.trials.results.tuning import TuneResult

_HOURS_IN_A_MONTH = 730


def worth(result: TuneResult) -> Iterator[str]:
    capacity, saving = result.capacity, result.saving
    if not capacity:
        return
    if not capacity.rate:
        yield f"In longer runs, no rate kept the limits. {capacity.why_none(result.config.goodput)}"
        return
    if saving and saving.default.rate:
        default = saving.default
        text = f"By that gain, the default holds {rate_text(saving.default.rate)} requests/s"
        if default.replicas:
            text += f", and needs {counted(default.replicas * default.gpus, 'GPU')} for your demand"
        if default.cost_per_million_output_tokens is not None:
            text += f". A million of its output tokens cost {money(default.cost_per_million_output_tokens)}"
        yield f"{text}."
    if saving and saving.gpus is not None:
        if saving.gpus <= 0:
            yield "At this demand the tuned config saves no GPU, since replicas come whole."
        elif saving.per_hour is not None:
            amounts = (
                f"{money(saving.per_hour)} an hour, or {money(saving.per_hour * _HOURS_IN_A_MONTH)} a month"
            )
            yield f"The tuned config saves {counted(saving.gpus, 'GPU')}: {amounts}."
    yield from answer(capacity, result.config)


def gpus_saved(result: TuneResult) -> str:
    """The end of a headline."""
    gpus = result.saving.gpus if result.saving else None
    return f", which saves {counted(gpus, 'GPU')}" if gpus and gpus > 0 else ""

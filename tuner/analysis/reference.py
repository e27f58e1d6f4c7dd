"""reference.json: a run's per-request counts and its speed, for a later run to be tested against."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError, field_serializer

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import RunWarning
from servetune.runtime.scheduling.draft_schedule import merged
from servetune.runtime.scheduling.request import Round
from servetune.tuner.analysis.speed import ReferenceSpeed
from servetune.tuner.base.fields import Frozen
from servetune.tuner.base.files import read_text
from servetune.tuner.base.identity import digest
from servetune.tuner.base.text import first_problem
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.measurement import DraftCounts, Measurement
from servetune.tuner.trials.trial import Loaded

REFERENCE_FILE = "reference.json"


class Counts(Frozen):
    conversation: int
    prompt: str  # a digest
    output: tuple[int, ...]
    rounds: tuple[Round, ...]
    correct: bool | None
    tally: DraftCounts | None = None

    def with_implied_length(self, draft_length: int | None) -> "Counts":
        rounds = (one._replace(drafted=0) if one.drafted == draft_length else one for one in self.rounds)
        return self.model_copy(update={"rounds": tuple(rounds)})

    @field_serializer("rounds")
    def _stored_rounds(self, rounds: tuple[Round, ...]) -> list[tuple[int, ...]]:
        """Scripts that were written for format 1 unpack three numbers."""
        return [tuple(one) if one.drafted else one[:3] for one in rounds]


def counts_of(measurement: Measurement) -> tuple[Counts, ...]:
    return tuple(
        Counts.model_construct(  # these need no validation, which is slow
            conversation=request.conversation,
            prompt=digest(request.prompt_token_ids),
            output=tuple(request.output_token_ids),
            rounds=request.rounds,
            correct=request.correct,
            tally=request.tally,
        )
        for request in measurement.requests
    )


def conditions_of(config: Config, prompts_digest: str, draft_length: int | None) -> dict[str, Any]:
    """What two runs must share for their counts to be comparable. The prompts come last, as the vaguest.

    `draft_length` is None while it is not known.
    """
    workload = config.workload
    sampled = {"workload.top_p": workload.top_p, "seed": config.seed} if workload.temperature else {}
    draft = config.draft
    schedule = [list(step) for step in merged(draft.steps)] if draft.follows_the_load else None
    return {
        **({} if draft_length is None else {"draft.schedule": schedule, "draft.length": draft_length}),
        "workload.temperature": workload.temperature,
        **sampled,
        "workload.ignore_eos": workload.ignore_eos,
        "workload.max_tokens": workload.max_tokens,
        "workload.requests": workload.requests,
        "prompts": prompts_digest,
    }


class Reference(Frozen):
    format: Literal[1, 2]
    conditions: dict[str, Any]
    made_with: dict[str, str]  # none of it must match
    fault: str
    passed: bool
    requests: tuple[Counts, ...]
    eval_digest: str | None = None  # of its prompts, answers and scorer
    eval_marks: tuple[bool, ...] = ()
    speed: ReferenceSpeed | None = None  # earlier releases recorded none, and a search for capacity has none

    @classmethod
    def of(
        cls,
        config: Config,
        loaded: Loaded,
        measurement: Measurement,
        passed: bool,
        speed: ReferenceSpeed | None = None,
    ) -> "Reference":
        fixed_length = None if config.draft.follows_the_load else measurement.draft_length
        return cls(
            format=2,
            conditions=conditions_of(config, loaded.prompts_digest, measurement.draft_length),
            made_with={
                "model": config.model.path,
                "quantization": config.model.quantization,
                "draft": config.draft.path or config.draft.name,
                "arm": config.arm.name,
                "concurrency": str(config.workload.concurrency),
                "graphs": str(config.graphs),
                "backend": measurement.environment.backend,
                "device": measurement.environment.device,
                "dtype": config.model.dtype,
                **({"model_commit": config.model.revision} if config.model.revision else {}),
                **({"draft_commit": config.draft.revision} if config.draft.revision else {}),
            },
            fault=config.fault,
            passed=passed,
            requests=tuple(counts.with_implied_length(fixed_length) for counts in counts_of(measurement)),
            eval_digest=loaded.eval_digest,
            eval_marks=tuple(answer.correct for answer in measurement.answers),
            speed=speed,
        )

    @classmethod
    def read(cls, folder: Path) -> "Reference":
        file = folder if folder.is_file() else folder / REFERENCE_FILE
        try:
            reference = cls.model_validate_json(read_text(file, "gates.reference"))
        except ValidationError as error:
            cause = f"is not a reference of format 1 or 2 ({first_problem(error)})"
        else:
            if reference.fault == "none" and reference.passed:
                return reference
            cause = "failed its gates" if reference.fault == "none" else f"ran with fault={reference.fault}"
        raise BadInput(f"gates.reference: {file} {cause}. Name the folder of a healthy `measure` run.")

    @property
    def draft_length(self) -> int:
        return int(self.conditions.get("draft.length", 0))

    def moved_checkpoints(self, config: Config) -> Iterator[RunWarning]:
        """Another checkpoint is a choice of the user's. The same name with other weights may not be."""
        for name, source in (("model", config.model), ("draft", config.draft)):
            theirs = self.made_with.get(f"{name}_commit")
            if theirs and self.made_with.get(name) == source.path and source.revision not in (None, theirs):
                yield RunWarning(
                    "other_revision",
                    f"gates.reference was made with the commit {theirs} of {source.path}, and this run has "
                    f"{source.revision}. Set {name}.revision={theirs} to run the same weights.",
                )

    def check_comparable(self, conditions: dict[str, Any]) -> None:
        for key, value in conditions.items():
            theirs = self.conditions.get(key)
            if theirs != value:
                difference = (
                    "other prompts, or other settings in their rows"
                    if key == "prompts"
                    else f"{key}={theirs}, and this run has {value}"
                )
                raise BadInput(
                    f"gates.reference was made with {difference}. Match it, or measure a new reference."
                )

    def check_speed(self, config: Config, device: str) -> None:
        if not self.speed:
            raise BadInput(
                "gates.reference holds no speed figures, which a speed gate needs. "
                "Record it again with `measure`."
            )
        self.speed.check_comparable(config, device)

    def check_eval(self, eval_digest: str | None) -> None:
        if eval_digest and eval_digest != self.eval_digest:
            how = "other rows, answers or scorer in probes.eval" if self.eval_digest else "no probes.eval"
            raise BadInput(f"gates.reference was made with {how}. Match it, or measure a new reference.")

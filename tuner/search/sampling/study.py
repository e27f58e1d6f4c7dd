"""Optuna, behind ask and tell over a space of distinct candidates.

The sampler works on a study in memory. The stored study gets each trial once it has ended, in one write, so
a kill leaves none of them running.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from servetune.tuner.search.sampling.importance import importance
from servetune.tuner.stores.optuna_storage import OptunaStorage
from servetune.tuner.trials.failure import Failure

Candidate = TypeVar("Candidate", bound=Hashable)
Direction = Literal["minimize", "maximize"]


# TPE's time grows with its trials. Past this many, it sees the best and an even sample of the rest.
_MOST_SEEN = 300


class Space(Protocol[Candidate]):
    @property
    def axes(self) -> Mapping[str, Sequence[Any]]:
        """Each parameter's values: a range is ordered, anything else is a set of choices."""

    def point(self, candidate: Candidate, /) -> dict[str, Any]: ...

    def identity(self, candidate: Candidate, /) -> str: ...

    def nearest(self, point: Mapping[str, Any], tried: Collection[Candidate], /) -> Candidate | None:
        """None once every candidate has been tried."""


class Study(Generic[Candidate]):
    def __init__(
        self, space: Space[Candidate], directions: Sequence[Direction], sampler: str, seed: int
    ) -> None:
        self._space, self._directions, self._sampler, self._seed = space, directions, sampler, seed
        self._distributions: dict[str, BaseDistribution] = {
            axis: IntDistribution(values[0], values[-1])
            if isinstance(values, range)
            else CategoricalDistribution(values)
            for axis, values in space.axes.items()
        }
        self._ended: list[FrozenTrial] = []
        self._sampling: optuna.Study | None = None
        self._sampling_until = 0
        self._keep: Callable[[Candidate, FrozenTrial], None] | None = None
        self.tried: set[Candidate] = set()

    def keep_in(self, store: OptunaStorage, name: str, format_1_text: Callable[[Candidate], str]) -> None:
        """The trials that format 1 stored have no identity, and are known by their text."""
        with store.guarded():
            stored = optuna.create_study(
                storage=store.storage, study_name=name, directions=self._directions, load_if_exists=True
            )
            attributes = [trial.user_attrs for trial in stored.get_trials(deepcopy=False)]
        identities = {found["identity"] for found in attributes if "identity" in found}
        texts = {found["measured"] for found in attributes if "identity" not in found}

        def keep(candidate: Candidate, trial: FrozenTrial) -> None:
            if self._space.identity(candidate) in identities or (texts and format_1_text(candidate) in texts):
                return
            with store.guarded():
                stored.add_trial(trial)

        self._keep = keep

    def ask(self, preferred: Iterable[Candidate | None] = ()) -> Candidate | None:
        """The first of `preferred` that is new, or else the sampler's choice. None if none is left."""
        candidate = next((c for c in preferred if c is not None and c not in self.tried), None)
        if candidate is None:
            candidate = self._space.nearest(self.sample(), self.tried)
        if candidate is not None:
            self.tried.add(candidate)
        return candidate

    def tell(self, candidate: Candidate, outcome: Sequence[float] | Failure, violation: float = 0) -> None:
        """It also takes what was measured before a resume. `violation` is above 0 for a broken limit."""
        self.tried.add(candidate)
        failure, values = (outcome, None) if isinstance(outcome, Failure) else (None, list(outcome))
        attributes = {"measured": str(candidate), "identity": self._space.identity(candidate)}

        def trial(state: TrialState) -> FrozenTrial:
            return optuna.trial.create_trial(
                state=state,
                values=values,
                params=self._space.point(candidate),
                distributions=self._distributions,
                user_attrs=attributes | ({"failure": failure.reason} if failure else {}),
                constraints={"gates": 1 if failure else violation},
            )

        # TPE ignores a failed trial, and would ask for its like again. It does learn from a pruned one.
        self._ended.append(trial(TrialState.PRUNED if failure else TrialState.COMPLETE))
        if self._sampling:
            self._sampling.add_trial(self._ended[-1])
        if self._keep:
            self._keep(
                candidate, trial(TrialState.FAIL) if failure and not failure.pruned else self._ended[-1]
            )

    def importance(self) -> dict[str, float]:
        """Each varied parameter's share in the first objective. Empty if they cannot be told apart."""
        complete = [trial for trial in self._ended if trial.values]
        ordered = {axis for axis, values in self._space.axes.items() if isinstance(values, range)}
        return importance(
            [trial.params for trial in complete], [trial.values[0] for trial in complete], ordered
        )

    def sample(self) -> dict[str, Any]:
        if not self._sampling or len(self._ended) >= self._sampling_until:
            self._sampling, self._sampling_until = self._new_sampling(), len(self._ended) + _MOST_SEEN // 2
        asked = self._sampling.ask(self._distributions)
        self._sampling.tell(asked, state=TrialState.FAIL)  # what is told is the candidate that really ran
        return asked.params

    def _new_sampling(self) -> optuna.Study:
        seed = (self._seed + len(self._ended)) % 2**32  # or a resumed study would repeat its first draws
        sampler = (
            optuna.samplers.RandomSampler(seed)
            if self._sampler == "random"
            else optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
        )
        study, seen = optuna.create_study(sampler=sampler, directions=self._directions), self._ended
        if len(seen) > _MOST_SEEN:
            best = {i for objective in range(len(self._directions)) for i in self._best(objective)}
            stride = len(seen) // (_MOST_SEEN // 2)
            seen = [trial for i, trial in enumerate(seen) if i in best or i % stride == 0]
        study.add_trials(seen)
        return study

    def _best(self, objective: int) -> list[int]:
        sign = 1 if self._directions[objective] == "minimize" else -1
        ranks = [
            (t.constraints["gates"], sign * t.values[objective], i)
            for i, t in enumerate(self._ended)
            if t.values
        ]
        return [index for *_, index in sorted(ranks)[:25]]

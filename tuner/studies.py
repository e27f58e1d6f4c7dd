"""Optuna, behind ask and tell over a space of distinct candidates."""

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from servetune.tuner.stores import create_once
from servetune.tuner.trial import Failure

Candidate = TypeVar("Candidate", bound=Hashable)


class Space(Protocol[Candidate]):
    @property
    def axes(self) -> Mapping[str, Sequence[Any]]:
        """Each parameter's values: a range is ordered, anything else is a set of choices."""

    def point(self, candidate: Candidate, /) -> dict[str, Any] | None: ...

    def nearest(self, point: Mapping[str, Any], tried: Collection[Candidate], /) -> Candidate | None:
        """None once every candidate has been tried."""


class StudyStore:
    def __init__(self, home: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = create_once(home / "studies.db", lambda url: optuna.storages.RDBStorage(url).engine.dispose())
        self.storage = optuna.storages.RDBStorage(url, engine_kwargs={"connect_args": {"timeout": 60}})


class Study(Generic[Candidate]):
    def __init__(
        self,
        store: StudyStore,
        name: str,
        space: Space[Candidate],
        direction: Literal["minimize", "maximize"],
        first: Iterable[Candidate],
        trials: int,
        seed: int,
    ) -> None:
        """The candidates in `first` are asked first, whether or not they lie in the space."""
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(3, trials // 4))
        self._study = optuna.create_study(
            storage=store.storage, study_name=name, sampler=sampler, direction=direction
        )
        self._space = space
        self._distributions: dict[str, BaseDistribution] = {
            axis: IntDistribution(values[0], values[-1])
            if isinstance(values, range)
            else CategoricalDistribution(values)
            for axis, values in space.axes.items()
        }
        self._first = deque(dict.fromkeys(first))
        self._trials_left = trials
        self._asked: dict[Candidate, optuna.Trial] = {}
        self._sign = 1 if direction == "minimize" else -1
        self.values: dict[Candidate, float] = {}

    def ask(self) -> Candidate | None:
        """The next candidate, never one that was asked before. None when the trials or the space run out."""
        if not self._trials_left:
            return None
        candidate: Candidate | None
        if self._first:
            candidate = self._first.popleft()
            if point := self._space.point(candidate):
                self._study.enqueue_trial(point)
            trial = self._study.ask(self._distributions if point else None)
        else:
            trial = self._study.ask(self._distributions)
            candidate = self._space.nearest(trial.params, self._asked)
        if candidate is None:
            self._study.tell(trial, state=TrialState.PRUNED)
            self._trials_left = 0
            return None
        trial.set_user_attr("measured", str(candidate))
        self._asked[candidate] = trial
        self._trials_left -= 1
        return candidate

    def ask_next(self, candidate: Candidate) -> None:
        if candidate not in self._asked:
            self._first = deque(dict.fromkeys([candidate, *self._first]))

    def tell(self, candidate: Candidate, outcome: float | Failure, failed_gates: int = 0) -> None:
        trial = self._asked[candidate]
        trial.set_constraint("failed_gates", failed_gates)
        if isinstance(outcome, Failure):
            trial.set_user_attr("failure", outcome.reason)
            self._study.tell(trial, state=TrialState.FAIL)
        else:
            self.values[candidate] = outcome
            self._study.tell(trial, outcome)

    def ranked(self) -> list[Candidate]:
        """The candidates that did not fail, best first."""
        return sorted(self.values, key=lambda candidate: self._sign * self.values[candidate])

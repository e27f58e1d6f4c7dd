"""Fixed limits, and paired tests of a run's counts against a reference's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import scipy  # its `stats` takes seconds, and so loads only when it is used

from servetune.runtime.scheduling.request import Round
from servetune.tuner.analysis.acceptance import paired_units, ratio_influence, size_name
from servetune.tuner.analysis.reference import Counts, Reference, counts_of
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.limits import GatesConfig
from servetune.tuner.trials.findings import RESUMED, Gate, Metrics
from servetune.tuner.trials.measurement import Measurement

_MIN_CONVERSATIONS = 3
_MIN_ROUNDS = 12
# A test that passes proves its size healthy only if it rules out a drop this large.
_COLLAPSE = 0.15
_LOWEST_VALUES = {"acceptance_length": 1}  # of the other metrics, 0

# By conversation: tokens and rounds in the run, then tokens and rounds in the reference.
_PairedCounts = Mapping[int, np.ndarray]
_PairedMarks = Sequence[tuple[bool | None, bool | None]]  # whether the run is right, and the reference


def fixed_gates(config: GatesConfig, metrics: Metrics) -> list[Gate]:
    gates = []
    for key, limit in config.fixed_limits.items():
        side, _, metric = key.partition("_")
        # Only a server can fail a request and go on, and a capacity counts such a request as a miss.
        applies = key != "max_failed_requests" or (metric in metrics and "capacity_req_s" not in metrics)
        if applies:
            value = metrics.get(metric)
            passed = value is not None and (value >= limit if side == "min" else value <= limit)
            can_fail = not passed or side == "max" or limit > _LOWEST_VALUES.get(metric, 0)
            is_close = (low := metrics.get(f"{metric}_low")) is not None and low < limit
            gates.append(
                Gate(key, passed, value, limit, conclusive=not (passed and is_close), can_fail=can_fail)
            )
    return gates


def attainment_gates(config: Config, metrics: Metrics) -> list[Gate]:
    """A config that keeps the limits at no rate fails this. No other has it."""
    if metrics.get("capacity_req_s") != 0:
        return []
    return [Gate("min_attainment", False, metrics["attainment"], config.capacity.attainment)]


def is_of_all_repeats(gate: Gate) -> bool:
    """A fixed limit or a speed gate. The other tests pair the requests of one run."""
    return gate.name in GatesConfig.model_fields or bool(gate.speed)


def gates_against(
    reference: Reference, config: GatesConfig, run: Measurement, scheduled: bool = False
) -> list[Gate]:
    """A server that drafts less than it did, or not at all, has regressed. It is no fault of the input."""
    counts = counts_of(run)
    drafted, should_draft = (any(map(_has_rounds, side)) for side in (counts, reference.requests))
    length = run.draft_length if drafted or scheduled or not should_draft else 0
    if length != reference.draft_length:
        return [Gate("draft_length", False, length, reference.draft_length, reference.draft_length)]
    if not (run.answers and reference.eval_marks):
        return paired_gates(config, counts, reference.requests, scheduled=scheduled)
    # The eval takes half of `alpha`.
    halved = config.model_copy(update={"alpha": config.alpha / 2})
    marks = list(zip((answer.correct for answer in run.answers), reference.eval_marks, strict=True))
    return [
        *paired_gates(halved, counts, reference.requests, scheduled=scheduled),
        _eval_test(marks, config.tolerance, halved.alpha),
    ]


def _has_rounds(request: Counts) -> bool:
    return bool(request.rounds or (request.tally and request.tally.rounds))


def paired_gates(
    config: GatesConfig, run: Sequence[Counts], *references: Sequence[Counts], scheduled: bool = False
) -> list[Gate]:
    """They share `alpha`: half for overall acceptance, a quarter for all sizes, a quarter for accuracy.

    Under a schedule, each round is held against rounds of its own length, in whichever reference has them.
    The rounds that follow a pause then get a test of their own, with half of the first share.
    """
    priced = list(_priced_rounds(run, references, scheduled))
    wholes = {"acceptance_length": _tally(priced) if scheduled else paired_units(run, references[0])}
    if scheduled:
        wholes[RESUMED] = _tally(one for one in priced if one.follows_a_pause)
    sizes = sorted({one.round.graph_size for one in priced})
    tallies = {size: _tally(one for one in priced if one.round.graph_size == size) for size in sizes}
    by_size = {size: tally for size, tally in tallies.items() if _is_enough(tally)}
    gates = [
        _length_test(name, tally, config.tolerance, config.alpha / 2 / len(wholes))
        for name, tally in wholes.items()
        if _is_enough(tally)
    ]
    gates += [
        _length_test(
            f"acceptance_length/{size_name(s)}", t, config.tolerance, config.alpha / 4 / len(by_size), s
        )
        for s, t in by_size.items()
    ]
    marks = [(ours.correct, theirs.correct) for ours, theirs in zip(run, references[0], strict=True)]
    if all(None not in pair for pair in marks):
        gates.append(_accuracy_test("gsm8k_accuracy", marks, config.alpha / 4))
    return gates


class _Priced(NamedTuple):
    conversation: int
    round: Round
    their_rounds: float  # that a reference spent on its tokens
    follows_a_pause: bool  # its request has had a step without drafts


def _priced_rounds(
    run: Sequence[Counts], references: Sequence[Sequence[Counts]], by_length: bool
) -> Iterator[_Priced]:
    """Sets each round against the rounds that a reference spent on the very same tokens.

    Small graphs serve the tail of a run, where answers are long and easy to draft. Comparing whole
    requests would take that for an effect of the size, so only text that both runs share counts.
    """
    for ours, *others in zip(run, *references, strict=True):
        cost = {
            (token, one.drafted * by_length): 1 / (1 + one.accepted)
            for theirs in others
            for shared in [_shared_tokens(ours, theirs)]
            for one in theirs.rounds
            for token in range(one.position, min(one.position + 1 + one.accepted, shared))
        }
        position, has_paused = 1, False
        for one in ours.rounds:
            has_paused, position = has_paused or one.position > position, one.position + 1 + one.accepted
            keys = [(token, one.drafted * by_length) for token in range(one.position, position)]
            if all(key in cost for key in keys):
                yield _Priced(ours.conversation, one, sum(map(cost.__getitem__, keys)), has_paused)


def _shared_tokens(ours: Counts, theirs: Counts) -> int:
    if ours.prompt != theirs.prompt:
        return 0
    differing = (i for i, (a, b) in enumerate(zip(ours.output, theirs.output, strict=False)) if a != b)
    return next(differing, min(len(ours.output), len(theirs.output)))


def _tally(rounds: Iterable[_Priced]) -> _PairedCounts:
    tally: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for one in rounds:
        tokens = 1 + one.round.accepted
        tally[one.conversation] += [tokens, 1, tokens, one.their_rounds]
    return dict(tally)


def _is_enough(tally: _PairedCounts) -> bool:
    counts = np.array(list(tally.values()))
    return len(counts) >= _MIN_CONVERSATIONS and bool(counts.sum(0).min() >= _MIN_ROUNDS)


def _length_test(
    name: str, tally: _PairedCounts, tolerance: float, alpha: float, graph_size: int | None = None
) -> Gate:
    """A one-sided paired t test that the log ratio of the pooled lengths is below the tolerated drop."""
    tokens, rounds, their_tokens, their_rounds = np.array(list(tally.values())).T
    value, reference = float(tokens.sum() / rounds.sum()), float(their_tokens.sum() / their_rounds.sum())
    error = scipy.stats.sem(ratio_influence(tokens, rounds) - ratio_influence(their_tokens, their_rounds))
    shrink = math.exp(-scipy.stats.t.ppf(1 - alpha, len(tally) - 1) * error)
    limit = reference * (1 - tolerance) * shrink
    passed = value >= limit * (1 - 1e-12)  # equal counts must pass at zero tolerance, whatever the rounding
    conclusive = not passed or value * shrink > reference * (1 - _COLLAPSE)
    return Gate(name, passed, value, limit, reference, graph_size, conclusive)


def _accuracy_test(name: str, pairs: _PairedMarks, alpha: float) -> Gate:
    """McNemar's exact test: among questions that only one run gets right, each is as likely to be it."""
    gained = sum(bool(ours and not theirs) for ours, theirs in pairs)
    lost = sum(bool(theirs and not ours) for ours, theirs in pairs)
    theirs_right = sum(bool(theirs) for _, theirs in pairs)
    fewest_gained = int(scipy.stats.binom.ppf(alpha, gained + lost, 0.5)) if gained + lost else 0
    right, limit = theirs_right + gained - lost, max(theirs_right + 2 * fewest_gained - gained - lost, 0)
    value, floor, reference = (count / len(pairs) for count in (right, limit, theirs_right))
    # With few right answers in the reference, even the loss of them all could be chance.
    return Gate(name, right >= limit, value, floor, reference, can_fail=0.5**theirs_right < alpha)


def _eval_test(pairs: _PairedMarks, tolerance: float, alpha: float) -> Gate:
    """The same test, but a drop must also exceed the tolerance.

    Its limit is the lowest score that would pass with the rows that the run has gained, so that it shows how
    large a drop the file can hide.
    """
    gate = _accuracy_test("eval_accuracy", pairs, alpha)
    gained, theirs_right = sum(pair == (True, False) for pair in pairs), sum(bool(pair[1]) for pair in pairs)
    net_losses = np.arange(1, theirs_right + 1)
    by_chance = int((scipy.stats.binom.cdf(gained, 2 * gained + net_losses, 0.5) >= alpha).sum())
    tolerated = math.floor(theirs_right * tolerance)
    limit = (theirs_right - max(by_chance, tolerated)) / len(pairs)
    passed = (gate.value or 0) >= limit
    return replace(
        gate, passed=passed, limit=limit, conclusive=not passed or by_chance <= tolerated, can_fail=limit > 0
    )


def junit_xml(gates: Sequence[Gate], provisional: bool) -> str:
    failures = sum(not gate.passed for gate in gates)
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name="servetune", tests=str(len(gates)), failures=str(failures)
    )
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="provisional", value=str(provisional).lower())
    if idle := [gate.name for gate in gates if not gate.is_a_test]:
        ElementTree.SubElement(properties, "property", name="cannot_fail", value=", ".join(idle))
    for gate in gates:
        case = ElementTree.SubElement(suite, "testcase", classname="servetune.gates", name=gate.name)
        if not gate.passed:
            ElementTree.SubElement(case, "failure", message=str(gate))
        elif gate.speed:
            ElementTree.SubElement(case, "system-out").text = str(gate)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"

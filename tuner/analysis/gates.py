"""Fixed limits, and paired tests of a run's counts against a reference's."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

import numpy as np
import scipy  # its `stats` takes seconds, and so loads only when it is used

from servetune.tuner.analysis.acceptance import paired_units, ratio_influence, size_name
from servetune.tuner.analysis.reference import Counts, Reference, counts_of
from servetune.tuner.config.sections.limits import GatesConfig
from servetune.tuner.trials.findings import Gate, Metrics
from servetune.tuner.trials.measurement import Measurement

_MIN_CONVERSATIONS = 3
_MIN_ROUNDS = 12
# A test that passes proves its size healthy only if it rules out a drop this large.
_COLLAPSE = 0.15
_LOWEST_VALUES = {"acceptance_length": 1}  # of the other metrics, 0

# By conversation: tokens and rounds in the run, then tokens and rounds in the reference.
_PairedCounts = Mapping[int, np.ndarray]


def fixed_gates(config: GatesConfig, metrics: Metrics) -> list[Gate]:
    """A key is min_ or max_, and then the name of its metric."""
    gates = []
    for key, limit in config:
        side, _, metric = key.partition("_")
        # Only a server can fail a request and go on.
        applies = metric in metrics or key != "max_failed_requests"
        if side in ("min", "max") and limit is not None and applies:
            value = metrics.get(metric)
            passed = value is not None and (value >= limit if side == "min" else value <= limit)
            can_fail = not passed or side == "max" or limit > _LOWEST_VALUES.get(metric, 0)
            gates.append(Gate(key, passed, value, limit, can_fail=can_fail))
    return gates


def is_fixed(gate: Gate) -> bool:
    return gate.name in GatesConfig.model_fields


def gates_against(reference: Reference, config: GatesConfig, run: Measurement) -> list[Gate]:
    """A server that drafts less than it did, or not at all, has regressed. It is no fault of the input."""
    counts = counts_of(run)
    drafted, should_draft = (any(map(_has_rounds, side)) for side in (counts, reference.requests))
    length = run.draft_length if drafted or not should_draft else 0
    if length == reference.draft_length:
        return paired_gates(config, counts, reference.requests)
    return [Gate("draft_length", False, length, reference.draft_length, reference.draft_length)]


def _has_rounds(request: Counts) -> bool:
    return bool(request.rounds or (request.tally and request.tally.rounds))


def paired_gates(config: GatesConfig, run: Sequence[Counts], reference: Sequence[Counts]) -> list[Gate]:
    """They share `alpha`: half for overall acceptance, a quarter for all sizes, a quarter for accuracy."""
    pairs = list(zip(run, reference, strict=True))
    overall = paired_units(run, reference)
    by_size = {size: tally for size, tally in sorted(_tallies_by_size(pairs).items()) if _is_enough(tally)}
    gates = [_length_test(overall, config.tolerance, config.alpha / 2, None)] if _is_enough(overall) else []
    gates += [
        _length_test(t, config.tolerance, config.alpha / 4 / len(by_size), s) for s, t in by_size.items()
    ]
    if all(ours.correct is not None and theirs.correct is not None for ours, theirs in pairs):
        gates.append(_accuracy_test(pairs, config.alpha / 4))
    return gates


def _tallies_by_size(pairs: Sequence[tuple[Counts, Counts]]) -> dict[int, _PairedCounts]:
    """Sets each round against the rounds that the reference spent on the very same tokens.

    Small graphs serve the tail of a run, where answers are long and easy to draft. Comparing whole
    requests would take that for an effect of the size, so only text that both runs share counts.
    """
    tallies: dict[int, dict[int, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(4)))
    for ours, theirs in pairs:
        if ours.prompt != theirs.prompt:
            continue
        differing = (i for i, (a, b) in enumerate(zip(ours.output, theirs.output, strict=False)) if a != b)
        shared = next(differing, min(len(ours.output), len(theirs.output)))
        cost = {r.position + i: 1 / (1 + r.accepted) for r in theirs.rounds for i in range(1 + r.accepted)}
        for position, accepted, size in ours.rounds:
            tokens = range(position, position + 1 + accepted)
            if tokens[-1] < shared and all(token in cost for token in tokens):
                tallies[size][ours.conversation] += [
                    len(tokens),
                    1,
                    len(tokens),
                    sum(map(cost.__getitem__, tokens)),
                ]
    return dict(tallies)


def _is_enough(tally: _PairedCounts) -> bool:
    counts = np.array(list(tally.values()))
    return len(counts) >= _MIN_CONVERSATIONS and bool(counts.sum(0).min() >= _MIN_ROUNDS)


def _length_test(tally: _PairedCounts, tolerance: float, alpha: float, graph_size: int | None) -> Gate:
    """A one-sided paired t test that the log ratio of the pooled lengths is below the tolerated drop."""
    tokens, rounds, their_tokens, their_rounds = np.array(list(tally.values())).T
    value, reference = float(tokens.sum() / rounds.sum()), float(their_tokens.sum() / their_rounds.sum())
    error = scipy.stats.sem(ratio_influence(tokens, rounds) - ratio_influence(their_tokens, their_rounds))
    shrink = math.exp(-scipy.stats.t.ppf(1 - alpha, len(tally) - 1) * error)
    limit = reference * (1 - tolerance) * shrink
    passed = value >= limit * (1 - 1e-12)  # equal counts must pass at zero tolerance, whatever the rounding
    conclusive = not passed or value * shrink > reference * (1 - _COLLAPSE)
    name = "acceptance_length" if graph_size is None else f"acceptance_length/{size_name(graph_size)}"
    return Gate(name, passed, value, limit, reference, graph_size, conclusive)


def _accuracy_test(pairs: Sequence[tuple[Counts, Counts]], alpha: float) -> Gate:
    """McNemar's exact test: among questions that only one run gets right, each is as likely to be it."""
    gained = sum(bool(ours.correct and not theirs.correct) for ours, theirs in pairs)
    lost = sum(bool(theirs.correct and not ours.correct) for ours, theirs in pairs)
    theirs_right = sum(bool(theirs.correct) for _, theirs in pairs)
    fewest_gained = int(scipy.stats.binom.ppf(alpha, gained + lost, 0.5)) if gained + lost else 0
    right, limit = theirs_right + gained - lost, max(theirs_right + 2 * fewest_gained - gained - lost, 0)
    value, floor, reference = (count / len(pairs) for count in (right, limit, theirs_right))
    # With few right answers in the reference, even the loss of them all could be chance.
    return Gate("gsm8k_accuracy", right >= limit, value, floor, reference, can_fail=0.5**theirs_right < alpha)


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
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"

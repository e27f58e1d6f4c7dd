"""Gates in words: each figure and its limit in their unit, and only real tests counted as passed."""

from collections.abc import Sequence

from servetune.dashboards.base.numbers import counted, figure, label_of
from servetune.dashboards.base.page import Row, Section, Status, Table
from servetune.tuner.trials.findings import RESUMED, Gate, SpeedChange

NONE_SET = Status("none set")
PASSED = Status("passed", "good")


def metric_of(gate_name: str) -> str:
    return gate_name.removeprefix("min_").removeprefix("max_").partition("/")[0]


def failed(names: Sequence[str]) -> Status:
    return Status(f"FAILED: {', '.join(names)}", "bad")


def status_of(gates: Sequence[Gate]) -> Status:
    if names := [gate.name for gate in gates if not gate.passed]:
        return failed(names)
    if any(gate.is_a_test for gate in gates):
        return PASSED
    return Status("none can fail") if gates else NONE_SET


def tally(gates: Sequence[Gate], provisional: bool) -> str:
    tests = [gate for gate in gates if gate.is_a_test]
    if not gates:
        return "No gate was set."
    if not tests:
        return f"No gate was set that can fail ({', '.join(gate.name for gate in gates)} cannot)."
    failures = sum(not gate.passed for gate in tests)
    text = f"Gates: {failures or len(tests)} of {len(tests)} {'FAILED' if failures else 'passed'}"
    if weak := sum(gate.passed and not gate.conclusive for gate in tests):
        text += f", {weak} of them on too little to rule out a drop"
    if idle := len(gates) - len(tests):
        text += f". Not counted: {counted(idle, 'gate')} that cannot fail"
    return f"{text}. No recorded reference stands behind them." if provisional else f"{text}."


def miss_text(gate: Gate) -> str:
    """A part of a sentence, such as: TTFT p99 is 12.5 ms, over its limit of 10 ms (max_ttft_ms_p99)."""
    if gate.speed:
        return _speed_miss(gate, gate.speed)
    name, (value, limit) = _quantity(gate.name), amounts(gate)
    if gate.value is None:
        return f"{name} has no value to hold to its limit of {limit} ({gate.name})"
    if gate.name == "draft_length":
        return f"the draft length is {value}, and that of the reference is {limit} ({gate.name})"
    side = "over" if gate.value > gate.limit else "under"
    reference = "" if gate.reference is None else f", where its reference has {figure(gate.reference)}"
    return f"{name} is {value}, {side} its limit of {limit}{reference} ({gate.name})"


def amounts(gate: Gate) -> tuple[str, str]:
    """The value and the limit, with their unit, and with enough digits to tell a miss."""
    if gate.speed:
        return "no value" if gate.value is None else f"{gate.value:.1%}", f"{100 * gate.limit:g}%"
    value = figure(gate.value)
    limit = f"{gate.limit:,.12g}" if gate.reference is None else figure(gate.limit)
    if not gate.passed and gate.value is not None and value == figure(gate.limit):
        value, limit = f"{gate.value:,.8g}", f"{gate.limit:,.8g}"
    unit = label_of(metric_of(gate.name)).partition(", ")[2]
    return "no value" if gate.value is None else f"{value} {unit}".strip(), f"{limit} {unit}".strip()


def gates_section(gates: Sequence[Gate], title: str = "Gates", remarks: Sequence[str] = ()) -> list[Section]:
    of_speed, gates = [gate for gate in gates if gate.speed], [gate for gate in gates if not gate.speed]
    has_reference = any(gate.reference is not None for gate in gates)
    rows = []
    for gate in gates:
        value, limit = amounts(gate)
        cells = [
            value,
            f"{bound_of(gate.name)} {limit}",
            *([figure(gate.reference)] if has_reference else []),
        ]
        rows.append(Row(gate.name, cells, _outcome(gate)))
    table = Table("gate", ["value", "limit", *(["reference"] if has_reference else [])], rows, "result")
    return [*_speed_section(of_speed), *([Section(title, [table, *remarks])] if gates else [])]


def _speed_section(gates: Sequence[Gate]) -> list[Section]:
    speeds, rows = [gate.speed for gate in gates if gate.speed], []
    if not speeds:
        return []
    for gate, speed in zip(gates, speeds, strict=True):
        worse, limit = amounts(gate)
        worse += " ({:.1%} to {:.1%})".format(*speed.interval) if speed.interval else ""
        rows.append(
            Row(gate.name, [figure(speed.value), figure(speed.reference), worse, limit], _outcome(gate))
        )
    table = Table("gate", ["value", "reference", "worse by", "limit"], rows, "result")
    runs = f"{counted(speeds[0].runs, 'run')} against the reference's {speeds[0].reference_runs}"
    remark = f"Of {runs}, with 95% intervals. Throughput is in output tokens/s, and times are in ms."
    return [Section("Speed against the reference", [table, remark], leads=True)]


def _speed_miss(gate: Gate, speed: SpeedChange) -> str:
    name, (value, limit) = label_of(speed.metric).partition(", ")[0], amounts(gate)
    if speed.value is None:
        return f"{name} has no value, where its reference has {figure(speed.reference)} ({gate.name})"
    change = f"{'fell' if speed.value < speed.reference else 'rose'} from {figure(speed.reference)}"
    return f"{name} {change} to {figure(speed.value)}, by {value}, and the limit is {limit} ({gate.name})"


def bound_of(gate_name: str) -> str:
    if gate_name == "draft_length":
        return "exactly"
    return "at most" if gate_name.startswith("max_") else "at least"


def _quantity(gate_name: str) -> str:
    name, size = label_of(metric_of(gate_name)).partition(", ")[0], gate_name.partition("/")[2]
    if name in ("failed requests", "banned sizes"):
        return f"the number of {name}"
    if gate_name == RESUMED:
        return f"the {name} after a pause in drafting"
    if size:
        return f"the {name} outside graphs" if size == "eager" else f"the {name} in the graph of size {size}"
    return name if name[0].isupper() else f"the {name}"


def _outcome(gate: Gate) -> Status:
    if not gate.passed:
        return Status("FAILED", "bad")
    if not gate.is_a_test:
        return Status("cannot fail")
    if gate.speed and not gate.conclusive:
        return Status("too noisy to tell")
    return (
        PASSED
        if gate.conclusive
        else Status(f"too few {'rounds' if 'acceptance' in gate.name else 'rows'} to tell")
    )

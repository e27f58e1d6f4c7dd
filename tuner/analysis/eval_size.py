"""Whether an eval has rows enough for what its gates ask."""

import math
from collections.abc import Iterator, Sequence

from servetune.runtime.base.notices import RunWarning
from servetune.tuner.analysis.accuracy import Z_95, wilson_interval
from servetune.tuner.trials.findings import Gate


def small_eval_warnings(gates: Sequence[Gate], rows: int, tolerance: float) -> Iterator[RunWarning]:
    for gate in gates:
        if gate.value is None:
            continue
        if gate.name == "min_eval_accuracy":
            low, high = wilson_interval(gate.value, rows)
            if low < gate.limit < high:
                gap, variance = abs(gate.value - gate.limit), gate.limit * (1 - gate.limit)
                needed = f" That takes about {math.ceil(Z_95**2 * variance / gap**2):,} rows." if gap else ""
                yield RunWarning(
                    "small_eval",
                    f"With {rows:,} rows, the eval cannot tell {gate.value:.1%} from its floor of "
                    f"{gate.limit:.1%}: the 95% interval is {low:.1%} to {high:.1%}.{needed}",
                )
        elif gate.name == "eval_accuracy" and not gate.conclusive:
            yield RunWarning(
                "small_eval",
                f"With {rows:,} rows, the eval cannot show a drop of {tolerance:.1%} (gates.tolerance) from "
                f"the reference's {gate.reference:.1%}. Even {gate.limit:.1%} would pass. Use more rows.",
            )

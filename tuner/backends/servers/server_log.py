"""Why a server ended, from its log."""

import re
from pathlib import Path

_TAIL_BYTES = 1 << 20
_LONGEST_CAUSE = 300
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): .*|\berror: .*")
# The engines' outer processes end on these, and the cause stands above them.
_ONLY_A_CONSEQUENCE = re.compile(
    r"root cause|EngineDeadError|initialization failed|BrokenPipe|Executor worker returned|"
    r"scheduler (?:is dead|died)|Received sigquit",
    re.IGNORECASE,
)


def cause_in(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    raised = [found[0] for line in lines if (found := _EXCEPTION.search(line))]
    by_likelihood = (
        [line for line in raised if "out of memory" in line.lower()],
        [line for line in raised if not _ONLY_A_CONSEQUENCE.search(line)],
        [line for line in lines if re.search("error|out of memory", line, re.IGNORECASE)],
        lines,
    )
    return next((found[-1][:_LONGEST_CAUSE] for found in by_likelihood if found), "and no output")

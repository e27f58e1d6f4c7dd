"""What a file holds and a run does not use. All of it is named: in a warning, or in a note if harmless."""

from dataclasses import dataclass

from servetune.runtime.base.notices import Notice, RunWarning

_MOST_NAMES = 30
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Reason:
    code: str | None  # of its warning; None for a plain note
    text: str  # with {names}, and the {origin} of the first


UNKNOWN = Reason(
    "unused_field",
    "servetune does not know {names}, and runs without ({origin}). If that is a part of the input, give it "
    "under a name from docs/traffic.md. If it is not, remove it.",
)
CONFLICTING = Reason(
    "unused_field", "Where two fields conflict, one is not used: {names} ({origin}). Keep the one you mean."
)
NOT_FOR_TRAINING = Reason(
    "unused_field",
    "Training does not use {names} ({origin}). It answers each first turn for up to train.max_tokens.",
)
BAD_ARGUMENTS = Reason(
    "unused_field",
    "The arguments of a call to {names} are not a JSON object, and are sent as an empty one, as vLLM does "
    "({origin}).",
)
SAMPLING = Reason(
    "row_sampling",
    "This run cannot apply a request's own {names} ({origin}). Lengths and acceptance may differ from your "
    "traffic's. docs/traffic.md says which backend takes which setting.",
)
NO_TEMPERATURE = Reason(
    "row_sampling",
    "A request's own {names} has no effect, since it has no temperature and the run is greedy ({origin}). "
    "Give the row a temperature, or set workload.temperature.",
)
NO_TURN_TO_WAIT_FOR = Reason(
    "unused_field",
    "A request that is sent by itself has no reply to wait after, so {names} is not used ({origin}). Give "
    "its conversation a session_id, or see workload.turns.",
)
FEW_HASH_IDS = Reason(
    "hash_ids",
    "With {names}, a prompt's hash_ids leave out whole blocks of it, which are then its own ({origin}). If "
    "an id stands for more tokens, set that key.",
)
REUSED_HASH_ID = Reason(
    "hash_ids",
    "A hash id stands for blocks of two lengths, and the shorter is taken as the start of the longer: "
    "{names} ({origin}). Check workload.hash_block.",
)
NOT_IN_TEMPLATE = Reason(
    "template_ignores",
    "The model's chat template does not use {names} ({origin}). Check that the file is meant for this model.",
)
LABEL = Reason(None, "Not used, since it does not change what is sent: {names} ({origin}).")
SUPERSEDED = Reason(None, "Not used where another column stands for it: {names} ({origin}).")
LAST_ANSWER = Reason(None, "A last answer in {names} is not sent, since the model gives it anew ({origin}).")
ANSWERS_REPLACED = Reason(None, "The model's own replies stand for the turns by {names} ({origin}).")
FIRST_THINK_TIME = Reason(None, "A first turn follows no reply, and so does not wait for {names} ({origin}).")
TITLE = Reason(None, "What stands above the header is skipped, starting with {names} ({origin}).")


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def quoted(name: str) -> str:
    return repr(name.strip()[:_LONGEST_NAME])


class Unused:
    def __init__(self, source: str) -> None:
        """`source` is what a row's number follows, such as "traffic.csv, line"."""
        self.source = source
        self._first_rows: dict[Reason, dict[str, int]] = {}

    def add(self, reason: Reason, name: str, number: int) -> None:
        self._first_rows.setdefault(reason, {}).setdefault(name, number)

    def notices(self) -> list[Notice]:
        notices: list[Notice] = []
        for reason, first_rows in self._first_rows.items():
            origin = f"see {self.source} {min(first_rows.values())}"
            text = reason.text.format(names=listed(list(map(quoted, first_rows))), origin=origin)
            notices.append(RunWarning(reason.code, text) if reason.code else text)
        return notices

"""The user's own eval: prompts or chats as in any traffic file, each with its answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.chat import values
from servetune.tuner.base.files import reading
from servetune.tuner.base.identity import digest
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.builder import ConversationBuilder
from servetune.tuner.traffic.columns import TRAFFIC_ROWS
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.encoding import TextModel
from servetune.tuner.traffic.files import TrafficFile
from servetune.tuner.traffic.layouts import TRAFFIC_MEANINGS, plain
from servetune.tuner.traffic.row_parser import RowParser
from servetune.tuner.traffic.rows import Row, RowFormat, read_rows, source_of
from servetune.tuner.traffic.scorers import ScorerName, check_for
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.traffic.unused import Unused
from servetune.tuner.traffic.workloads import prompts_digest

MAX_EVAL_ROWS = 100_000
_KEY = "probes.eval"
_FORMS = "Give each row a prompt, a question or messages, and an answer."
_DECIMAL_COMMA, _POINTED_THOUSANDS = re.compile(r"-?\d+,\d+"), re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def _as_traffic(names: Sequence[str]) -> list[str]:
    """A question is the prompt, unless the row has one."""
    if any(TRAFFIC_MEANINGS.get(plain(name)) in ("prompt", "chat", "ids") for name in names):
        return list(names)
    return ["prompt" if plain(name) == "question" else name for name in names]


_EVAL_ROWS = RowFormat(
    lambda name: plain(name) in ("answer", "question") or TRAFFIC_ROWS.is_read(name),
    lambda names: TRAFFIC_ROWS.weigh_header(_as_traffic(names)) + 4 * ("answer" in map(plain, names)),
    _FORMS,
)


@dataclass(frozen=True)
class Eval:
    conversations: list[Conversation]  # of one request each
    answers: list[str]
    scorer: ScorerName
    notices: list[Notice]

    @property
    def digest(self) -> str:
        return digest([prompts_digest(self.conversations), self.answers, self.scorer])


def load_eval(
    path: Path, scorer: ScorerName, max_tokens: int, workload: WorkloadConfig, model: TextModel
) -> Eval:
    """Its requests are greedy and end at a stop token, unless a row has settings of its own."""
    if model.tokenizer is None:
        raise BadInput(
            f"{_KEY}: the model has no tokenizer, so its replies are no text. Set the key to null."
        )
    with reading(path, _KEY):
        file, answers = _read(path, scorer)
    plainly = {"temperature": 0.0, "top_p": 1.0, "ignore_eos": False, "row_sampling": True, "turns": "last"}
    settings = workload.model_copy(update={**plainly, "max_tokens": max_tokens, "hash_ids": False})
    extras = file.extras(file.prompts, for_settings=True, for_hashes=False)
    builder = ConversationBuilder(settings, model, 0, source_of(path), extras, "probes.eval_max_tokens")
    conversations = [builder.conversation(prompt, 0) for prompt in file.prompts]
    return Eval(conversations, answers, scorer, [*file.notices, *builder.notices()])


def _read(path: Path, scorer: ScorerName) -> tuple[TrafficFile, list[str]]:
    unused = Unused(source_of(path))
    parser, prompts, answers, origins = RowParser(unused, with_times=False), [], [], []
    for index, row in enumerate(read_rows(path, _EVAL_ROWS, unused)):
        origin = f"{unused.source} {row[0]}"
        if index == MAX_EVAL_ROWS:
            raise BadInput(f"{_KEY}: {path} has over {MAX_EVAL_ROWS:,} rows. Use a part of it.")
        answer, rest = _split(row, origin, scorer)
        prompt = parser.parse(index, rest)
        if prompt is None or isinstance(prompt.content, int):
            raise BadInput(f"{origin} asks the model for no text. {_FORMS}")
        prompts.append(prompt)
        answers.append(answer)
        origins.append(origin)
    if not prompts:
        raise BadInput(f"{_KEY}: {path} holds no row. {_FORMS}")
    if scorer == "number":
        _check_points(answers, origins)
    layouts = list(parser.columns_by_names.values())
    return TrafficFile(path, _KEY, prompts, (), tuple(unused.notices()), layouts), answers


def _check_points(answers: Sequence[str], origins: Sequence[str]) -> None:
    """Where a comma marks decimals, a point may group thousands."""
    if with_a_comma := next(filter(_DECIMAL_COMMA.fullmatch, answers), None):
        for answer, origin in zip(answers, origins, strict=True):
            if _POINTED_THOUSANDS.fullmatch(answer):
                raise BadInput(
                    f"{origin}: the point in the answer {answer!r} may group thousands, since another answer "
                    f"is {with_a_comma!r}. Write all decimals with a point, and thousands with no mark."
                )


def _split(row: Row, origin: str, scorer: ScorerName) -> tuple[str, Row]:
    """Its answer, and the row without that."""
    number, names, row_cells = row
    columns = [column for column, name in enumerate(names) if plain(name) == "answer"]
    if len(columns) > 1:
        raise BadInput(f"{origin} has both {names[columns[0]]!r} and {names[columns[1]]!r}. Keep one.")
    if not columns or values.is_empty(cell := row_cells[columns[0]]):
        raise BadInput(f"{origin} has no answer. {_FORMS}")
    try:
        answer = _answer_text(cell)
        check_for(scorer, answer)
    except ValueError as error:
        raise cells.bad_cell(origin, names[columns[0]], cell, error) from None
    others = [column for column in range(len(names)) if column != columns[0]]
    return answer, (number, tuple(_as_traffic([names[c] for c in others])), [row_cells[c] for c in others])


def _answer_text(cell: Any) -> str:
    if type(cell) is float and cell.is_integer():  # pandas holds whole numbers so, beside others
        cell = int(cell)
    if type(cell) in (int, float, bool):
        return json.dumps(cell)
    if isinstance(cell, list | dict):
        raise ValueError("is not one answer. To allow several, use probes.scorer=regex and a|b")
    return values.text(cell).strip()

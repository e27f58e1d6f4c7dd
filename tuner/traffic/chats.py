"""What files do to chats, and requests do not. A ValueError says what is wrong."""

from typing import Any, NamedTuple

from servetune.runtime.chat import values
from servetune.runtime.chat.turns import KNOWN_FIELDS, Flaw, Message, NameUnused, as_tool, text_of_part
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.columns import is_output_length, think_reader
from servetune.tuner.traffic.unused import BAD_ARGUMENTS, CONFLICTING, UNKNOWN

REASONS = {Flaw.UNKNOWN: UNKNOWN, Flaw.CONFLICTING: CONFLICTING, Flaw.BAD_ARGUMENTS: BAD_ARGUMENTS}


def without_last_answer(turns: list[Message], name_unused: NameUnused) -> list[Message]:
    kept = list(turns)
    while kept and kept[-1]["role"] == "assistant":
        for name in kept.pop():
            if name not in KNOWN_FIELDS:
                name_unused(Flaw.UNKNOWN, name)
    return kept


class UserTurn(NamedTuple):
    text: str
    max_tokens: int | None = None
    think_s: float | None = None


def user_turns(cell: Any, name_unused: NameUnused) -> list[UserTurn]:
    """MT-Bench's texts, or AIPerf's objects that hold one each."""
    return [_user_turn(turn, name_unused) for turn in values.items(cell)]


def _user_turn(turn: Any, name_unused: NameUnused) -> UserTurn:
    max_tokens = think_s = None
    rest = dict(turn) if type(turn) is dict else turn
    for name, value in turn.items() if type(turn) is dict else ():
        try:
            if values.is_empty(value):
                continue
            if think_s is None and (read := think_reader(name)):
                think_s = read(rest.pop(name))
            elif max_tokens is None and is_output_length(name) and cells.length(value):
                max_tokens = cells.length(rest.pop(name))
        except ValueError as error:
            raise ValueError(f"has a turn whose {name} {error}") from None
    if not (text := text_of_part(rest, name_unused)):
        raise ValueError("has a turn without text. Remove it")
    return UserTurn(text, max_tokens, think_s)


def tools(cell: Any, is_sharegpt: bool) -> list[Any]:
    """ShareGPT lists bare functions, and engines take them only inside a tool."""
    given = values.items(cell)
    if not all(type(tool) is dict for tool in given):
        raise ValueError("has a tool that is not an object. Write each as OpenAI's requests do")
    return [as_tool(tool) if is_sharegpt and "function" not in tool else tool for tool in given]

"""What files do to chats, and requests do not. A ValueError says what is wrong."""

from typing import Any

from servetune.runtime.chat import values
from servetune.runtime.chat.turns import KNOWN_FIELDS, Flaw, Message, NameUnused, as_tool, text_of_part
from servetune.tuner.traffic.unused import BAD_ARGUMENTS, CONFLICTING, UNKNOWN

REASONS = {Flaw.UNKNOWN: UNKNOWN, Flaw.CONFLICTING: CONFLICTING, Flaw.BAD_ARGUMENTS: BAD_ARGUMENTS}


def without_last_answer(turns: list[Message], name_unused: NameUnused) -> list[Message]:
    kept = list(turns)
    while kept and kept[-1]["role"] == "assistant":
        for name in kept.pop():
            if name not in KNOWN_FIELDS:
                name_unused(Flaw.UNKNOWN, name)
    return kept


def user_turns(cell: Any, name_unused: NameUnused) -> list[str]:
    """MT-Bench's texts, or AIPerf's objects that hold one each."""
    texts = []
    for turn in values.items(cell):
        texts.append(text_of_part(turn, name_unused))
        if not texts[-1]:
            raise ValueError("has a turn without text. Remove it")
    return texts


def tools(cell: Any, is_sharegpt: bool) -> list[Any]:
    """ShareGPT lists bare functions, and engines take them only inside a tool."""
    given = values.items(cell)
    if not all(type(tool) is dict for tool in given):
        raise ValueError("has a tool that is not an object. Write each as OpenAI's requests do")
    return [as_tool(tool) if is_sharegpt and "function" not in tool else tool for tool in given]

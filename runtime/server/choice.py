"""One choice of a reply: from the engine's tokens to text, tool calls and a reason to finish."""

from dataclasses import dataclass, field

from servetune.runtime.scheduling.request import Logprobs
from servetune.runtime.server.engine_client import Generation
from servetune.runtime.server.order import Order, Sequence
from servetune.runtime.server.stops import StopStrings
from servetune.runtime.server.tool_calls import ToolCall
from servetune.runtime.server.vocabulary import Vocabulary, new_text_decoder


@dataclass(slots=True)
class Delta:
    """What a choice has gained. A whole reply is the sum of what a stream would have sent."""

    is_first: bool
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token in the output's text
    calls: list[tuple[int, ToolCall]] = field(default_factory=list)  # each with its number
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.offsets += later.offsets
        self.calls += later.calls
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(self, index: int, order: Order, generation: Generation, vocabulary: Vocabulary) -> None:
        self.index, self.generation = index, generation
        self.sequence: Sequence = order.sequences[index]
        self.output_tokens = 0
        self.finish_reason: str | None = None  # stop or length
        body, self._vocabulary = order.body, vocabulary
        self._decode, self._length = new_text_decoder("replace").decode, 0
        self._keeps_stop = body.include_stop_str_in_output
        stops = list(filter(None, body.stop))
        self._stops = StopStrings(stops, self._keeps_stop) if stops else None
        self._tools = order.new_tool_parser() if order.new_tool_parser else None
        self._calls, self._most_calls = 0, order.most_tool_calls
        self._hidden = vocabulary.special if body.skip_special_tokens else frozenset()
        if self._tools:
            self._hidden = frozenset(t for t in self._hidden if vocabulary.name(t) not in self._tools.marks)

    def take_news(self) -> Delta:
        """For a choice that has not finished, and whose generation has tokens."""
        generation, delta = self.generation, Delta(is_first=not self.output_tokens)
        tokens, logprobs = generation.tokens, generation.logprobs
        generation.tokens, generation.logprobs = [], []
        if self.sequence.only_scores:
            self.finish_reason = delta.finish_reason = "length"
            return delta
        stop_tokens, stops = self.sequence.request.stop_tokens, self._stops
        for token in tokens:
            is_stop = token in stop_tokens
            is_last = generation.finished and len(delta.tokens) + 1 == len(tokens)
            is_hidden = token in self._hidden or (is_stop and not self._keeps_stop)
            text = self._decode(b"" if is_hidden else self._vocabulary[token], is_last)
            delta.tokens.append(token)
            delta.offsets.append(self._length)
            self._length += len(text)
            delta.text += stops.passed(text, is_last) if stops else text
            if is_stop or (stops and stops.has_stopped):
                self.finish_reason = "stop"
                break
            if is_last:
                self.finish_reason = "length"
        delta.logprobs, delta.finish_reason = logprobs[: len(delta.tokens)], self.finish_reason
        self.output_tokens += len(delta.tokens)
        if self._tools:
            delta.text, calls = self._tools.split(delta.text, is_last=bool(self.finish_reason))
            numbered = list(enumerate(calls, self._calls))
            delta.calls = [
                call for call in numbered if self._most_calls is None or call[0] < self._most_calls
            ]
            self._calls += len(calls)
            if self._calls and self.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta

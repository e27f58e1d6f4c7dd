from dataclasses import dataclass, field, replace
from typing import NamedTuple

EAGER = 0  # stands in for a graph size
MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """These mean what they do in vLLM: penalties first, then the temperature, min_p, top_k and top_p."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0  # as a share of the likeliest token's probability
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the output
    presence_penalty: float = 0.0  # this and the next count the output alone
    frequency_penalty: float = 0.0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def is_argmax(self) -> bool:
        return not (self.temperature or self.has_penalties)


GREEDY = Sampling()


class Round(NamedTuple):
    """One verification of a request's drafts."""

    position: int  # output tokens before it
    accepted: int  # counted before the output is cut at a stop token or its cap, as vLLM counts
    graph_size: int  # of the step that made the drafts, which is the one before the verification
    drafted: int = 0  # a round that was stored without it had its run's draft length


class Logprobs(NamedTuple):
    """At one position, under the model's own distribution: no sampling setting is applied."""

    actual: float  # of the token that stands there
    top: list[tuple[int, float]]  # (token, logprob), from the likeliest


class Growth(NamedTuple):
    """What an engine has added to a request, for its copy in another process."""

    tokens: list[int]
    rounds: list[Round]
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]
    cached_tokens: int


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0  # fixes this request's samples, whatever it is batched with
    sampling: Sampling = GREEDY
    top_logprobs: int | None = None  # how many to list at each position; None asks for no logprobs
    scores_prompt: bool = False  # the prompt's tokens get logprobs too
    cache_salt: str | None = None  # requests share cached pages only if this is equal
    # The engine fills in the rest.
    output: list[int] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each output token
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # one for each prompt token but the first
    cached_tokens: int = 0  # of the prompt, which the prefix cache served
    cancelled: bool = False

    @property
    def longest(self) -> int:
        """Its length if no stop token comes."""
        return len(self.prompt) + self.max_tokens

    @property
    def finished(self) -> bool:
        is_full = len(self.output) >= self.max_tokens
        return is_full or self.cancelled or not self.stop_tokens.isdisjoint(self.output[-1:])

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.scores_prompt and not self.output

    def tokens_between(self, start: int, end: int) -> list[int]:
        """Of the prompt and the output together."""
        length = len(self.prompt)
        return self.prompt[start:end] + self.output[max(start - length, 0) : max(end - length, 0)]

    def growth_since(self, tokens: int, rounds: int) -> Growth:
        """Since it had that many. The prompt's logprobs go with the first token."""
        of_prompt = [] if tokens else self.prompt_logprobs
        new = self.output[tokens:], self.rounds[rounds:], self.logprobs[tokens:]
        return Growth(*new, of_prompt, self.cached_tokens)

    def grow(self, growth: Growth) -> None:
        self.output += growth.tokens
        self.rounds += growth.rounds
        self.logprobs += growth.logprobs
        self.prompt_logprobs += growth.prompt_logprobs
        self.cached_tokens = growth.cached_tokens

    def fresh(self) -> "Request":
        """The same request, before any engine has seen it."""
        return replace(
            self, output=[], rounds=[], logprobs=[], prompt_logprobs=[], cached_tokens=0, cancelled=False
        )

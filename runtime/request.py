from dataclasses import dataclass, field


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0  # fixes this request's samples, whatever it is batched with
    output: list[int] = field(default_factory=list)

    @property
    def longest(self) -> int:
        """Its length if no stop token comes."""
        return len(self.prompt) + self.max_tokens

    @property
    def finished(self) -> bool:
        return len(self.output) >= self.max_tokens or not self.stop_tokens.isdisjoint(self.output[-1:])

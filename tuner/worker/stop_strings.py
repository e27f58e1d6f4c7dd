"""The engine knows only tokens, so its clients watch for a request's stop strings."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[list[int]]], list[str] | None]


def length_at_a_stop(output: list[int], checked: int, stops: Sequence[str], decode: Decode) -> int | None:
    """Up to the token that completes a stop string, if one after the first `checked` does."""
    # A token has at least one byte. One more is read, since a tokenizer may strip a text's first space.
    reach = 1 + max(len(stop.encode()) for stop in stops)
    ends = range(checked + 1, len(output) + 1)
    tails = (decode([output[max(end - reach, 0) : end] for end in ends]) if ends else None) or ()
    return next((end for end, tail in zip(ends, tails, strict=False) if any(s in tail for s in stops)), None)

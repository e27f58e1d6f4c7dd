from typing import Any

_PIECE = 1 << 16  # characters


def is_far_too_long(text: str, tokenizer: Any | None, limit: int) -> bool:
    """Tokenising takes over 100 bytes for each character, so a long text is first counted piece by piece.

    A cut adds a few tokens at most, which twice the limit allows for.
    """
    most = 2 * limit
    if len(text) <= max(_PIECE, most) or tokenizer is None:
        return False
    counted = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        counted += len(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"])
        if counted > most:
            return True
    return False

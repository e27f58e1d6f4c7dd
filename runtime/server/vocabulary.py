"""The bytes that each token stands for. Text then needs only a UTF-8 decoder, which cuts no character."""

import codecs
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's fallback
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

new_text_decoder = codecs.getincrementaldecoder("utf-8")


class Vocabulary(dict[int, bytes]):
    """By token id, and filled as tokens come. With no tokenizer, every token is empty."""

    def __init__(self, tokenizer: Any | None) -> None:
        self._backend: Any = None if tokenizer is None else tokenizer.backend_tokenizer
        added = {} if tokenizer is None else tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, described in added.items() if described.special)
        self.update({token: described.content.encode() for token, described in added.items()})

    def __missing__(self, token: int) -> bytes:
        piece = self._backend and self._backend.id_to_token(token)
        self[token] = found = self._bytes_of(token, piece) if piece else b""  # a model may have spare rows
        return found

    def name(self, token: int) -> str:
        """As OpenAI shows a token among logprobs."""
        try:
            return self[token].decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])

    def _bytes_of(self, token: int, piece: str) -> bytes:
        # A decoder may drop the space that opens a text, so the token is read after a copy of itself.
        text: str = self._backend.decode([token, token])[len(self._backend.decode([token])) :]
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return text.encode() if text == piece else bytes.fromhex(byte[1])
        if "\ufffd" in self._backend.decode([token]) and all(symbol in _BYTE_OF for symbol in piece):
            return bytes(_BYTE_OF[symbol] for symbol in piece)
        return text.encode()

"""What it takes to write requests for a model, whichever engine serves it."""

from functools import cached_property
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.weights.stored_config import StoredConfig

_NO_LIMIT = 1 << 30
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class ModelText(StoredConfig):
    @property
    def context_limit(self) -> int:
        return self.setting("max_position_embeddings") or _NO_LIMIT

    @property
    def vocab_size(self) -> int:
        size = self.setting("vocab_size")
        if type(size) is not int:
            raise BadInput(f"model.path: the config.json of {self._files.path} has no vocab_size. Add it.")
        return size

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The config's and the tokenizer's, as in vLLM. A chat fine-tune often keeps its base's config."""
        stop = self._optional("generation_config.json").get("eos_token_id", self.setting("eos_token_id"))
        of_config = stop if isinstance(stop, list) else [stop]
        of_tokenizer = None if self.tokenizer is None else self.tokenizer.eos_token_id
        return frozenset(token for token in (*of_config, of_tokenizer) if token is not None)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What its makers advise, and what vLLM gives a request that sets nothing."""
        stored = self._optional("generation_config.json")
        return {key: stored[key] for key in _SAMPLING_KEYS if stored.get(key) is not None}

    @cached_property
    def tokenizer(self) -> Any | None:
        # Without these files transformers builds an empty tokenizer rather than fail.
        if not any(self._files.find(name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            return None
        from transformers import AutoTokenizer  # seconds, which random prompts do not need

        try:
            return AutoTokenizer.from_pretrained(
                self._files.path, revision=self._files.commit, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise BadInput(
                f"model.path: the tokenizer of {self._files.path} cannot be loaded ({error}). Fetch it again."
            ) from None

    def decode(self, outputs: list[list[int]]) -> list[str] | None:
        """None if the model has no tokenizer."""
        return (
            None if self.tokenizer is None else self.tokenizer.batch_decode(outputs, skip_special_tokens=True)
        )

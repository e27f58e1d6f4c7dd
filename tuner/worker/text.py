"""The worker behind a server's client. It holds the tokenizer, which would bring torch into the tuner."""

from servetune.kernels.gemm.tiles import Quantization
from servetune.runtime.weights.text import ModelText
from servetune.tuner.config.schema import Config, ModelConfig
from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.traffic.workloads import Conversation, build_conversations, workload_notes


class TextHost:
    _model: ModelText

    def open_model(self, model: ModelConfig) -> Quantization:
        self._model = ModelText(model.path, model.random_weights)
        return self._model.stored_as

    def model_type(self) -> str:
        return self._model.model_type

    def conversations(self, config: Config) -> tuple[list[Conversation], tuple[str, ...]]:
        return build_conversations(config.workload, self._model, config.seed), workload_notes(config)

    def encode(self, text: str) -> list[int]:
        assert self._model.tokenizer is not None  # only text has a second turn
        return list(self._model.tokenizer(text, add_special_tokens=False)["input_ids"])


if __name__ == "__main__":
    answer_calls(lambda *_: TextHost())

"""A model's tokenizer, which would bring torch into the tuner. A server's client runs this as a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from servetune.runtime.base.notices import Notice
from servetune.runtime.weights.files import ModelFiles
from servetune.runtime.weights.text import ModelText
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig
from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.processes.services import TextService
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.evals import Eval
from servetune.tuner.traffic.workloads import conversations_and_notices
from servetune.tuner.trials.trial import Checkpoint
from servetune.tuner.worker.own_eval import eval_of


@dataclass(frozen=True)
class Texts(TextService):
    open_model: Callable[[ModelConfig], ModelText]

    def checkpoint(self, model: ModelConfig) -> Checkpoint:
        opened = self.open_model(model)
        return Checkpoint(opened.format_name, opened.model_type, opened.commit)

    def head_commit(self, draft: DraftConfig) -> str | None:
        return ModelFiles(draft.path, "draft.path", draft.revision).commit if draft.path else None

    def conversations(self, config: Config) -> tuple[list[Conversation], tuple[Notice, ...]]:
        model = self.open_model(config.model)
        conversations, notices = conversations_and_notices(config.workload, model, config.seed)
        return conversations, (*notices, *model.warnings())

    def own_eval(self, config: Config) -> Eval | None:
        return eval_of(config, self.open_model(config.model))

    def encode(self, model: ModelConfig, text: str) -> list[int]:
        tokenizer = self.open_model(model).tokenizer
        assert tokenizer is not None  # only text has a later turn
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    def decode(self, model: ModelConfig, outputs: list[list[int]]) -> list[str] | None:
        return self.open_model(model).decode(outputs)


@cache
def _open_any_model(model: ModelConfig) -> ModelText:
    return ModelText(model.path, model.random_weights, model.revision)


if __name__ == "__main__":
    answer_calls(lambda *_: [Texts(_open_any_model)])

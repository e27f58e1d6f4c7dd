"""Accuracy probes. They run after the clock has stopped."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from servetune.kernels.gemm.routes import Gemm, NativeGemm
from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat.lengths import is_far_too_long
from servetune.runtime.kv.batch import upload
from servetune.runtime.kv.cache import KV_DTYPES
from servetune.runtime.models.base import Model
from servetune.runtime.models.teacher_forcing import run_over
from servetune.tuner.analysis.accuracy import matches_gsm8k
from servetune.tuner.base.identity import identity
from servetune.tuner.config.precision import precision_of
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.questions import ChoiceQuestion, QuestionFile, read_choice_questions
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.specs import open_source

_LOGIT_ROWS = 256  # at a time, since a row is as wide as the vocabulary


class Probes:
    def __init__(self, config: Config, report: Progress) -> None:
        self._source, self._report = open_source(config.model), report
        path = config.probes.multiple_choice
        file = read_choice_questions(path) if path else QuestionFile([], [])
        self._questions = [self._encoded(question) for question in file.questions]
        self.notices = file.notices
        self._choice_accuracy: dict[str, float] = {}  # by precision
        self._unquantized: Model | None = None

    def marked(
        self, records: Sequence[RequestRecord], conversations: Sequence[Conversation]
    ) -> tuple[RequestRecord, ...]:
        def mark(record: RequestRecord) -> RequestRecord:
            answer, tokenizer = conversations[record.conversation].answer, self._source.tokenizer
            assert answer is not None
            assert tokenizer is not None
            text = tokenizer.decode(record.output_token_ids, skip_special_tokens=True)
            return replace(record, correct=matches_gsm8k(text, answer))

        return tuple(map(mark, records) if conversations[0].answer else records)

    def run(
        self, config: Config, model: Model, gemm: Gemm, records: Sequence[RequestRecord]
    ) -> dict[str, float]:
        figures: dict[str, float] = {}
        kv_dtype = KV_DTYPES[config.kv.dtype]
        if config.probes.logit_requests:
            figures |= self._logit_agreement(config, model, gemm, records[: config.probes.logit_requests])
        if config.probes.multiple_choice:
            if (precision := identity(precision_of(config))) not in self._choice_accuracy:
                right = 0
                for tokens, letters, answer in self._questions:
                    hidden = self._hidden(model, tokens, gemm, kv_dtype)
                    right += model.head(hidden[-1:], gemm)[0, letters].argmax().item() == answer
                self._choice_accuracy[precision] = right / len(self._questions)
            figures["choice_accuracy"] = self._choice_accuracy[precision]
        return figures

    def _logit_agreement(
        self, config: Config, model: Model, gemm: Gemm, records: Sequence[RequestRecord]
    ) -> dict[str, float]:
        """Against the unquantised model, run eagerly over the tokens that were served.

        Greedy tokens stand for the served logits' top choice, so graphs, tiles and the handoff all count.
        """
        if self._unquantized is None:
            placement = self._source.placement(model.dtype, model.device, "none", model.ranks)
            is_plain = config.model.quantization == "none"
            self._unquantized = model if is_plain else self._source.load(placement, config.seed)
        plain, native = self._unquantized, NativeGemm("bf16")
        agreed, divergence, count = 0, 0.0, 0
        for record in records:
            tokens, start = (
                record.prompt_token_ids + record.output_token_ids[:-1],
                len(record.prompt_token_ids) - 1,
            )
            ours = self._hidden(model, tokens, gemm, KV_DTYPES[config.kv.dtype])[start:]
            theirs = self._hidden(plain, tokens, native, plain.dtype)[start:]
            served = upload(record.output_token_ids, model.device)
            for rows in (slice(first, first + _LOGIT_ROWS) for first in range(0, len(served), _LOGIT_ROWS)):
                actual = model.head(ours[rows], gemm).float().log_softmax(-1)
                expected = plain.head(theirs[rows], native).float().log_softmax(-1)
                chosen = served[rows] if record.is_argmax else actual.argmax(-1)
                # bf16 logits often tie, and either of two tied tokens is the top choice.
                agreed += int((expected.gather(1, chosen[:, None].long())[:, 0] == expected.amax(-1)).sum())
                divergence += (expected.exp() * (expected - actual)).sum().item()
            count += len(served)
        return {"logit_agreement": agreed / count, "logit_kl": divergence / count}

    def _hidden(self, model: Model, tokens: list[int], gemm: Gemm, kv_dtype: torch.dtype) -> torch.Tensor:
        self._report(1)
        return run_over(model, upload([tokens], model.device), gemm, kv_dtype)[0][0]

    def _encoded(self, question: ChoiceQuestion) -> tuple[list[int], list[int], int]:
        """The prompt's tokens, the token that stands for each choice, and the right one's index."""
        tokenizer = self._source.tokenizer
        if tokenizer is None:
            raise BadInput("probes.multiple_choice: the model has no tokenizer. Set the key to null.")
        if is_far_too_long(question.prompt, self._source.tokenizer, self._source.context_limit):
            raise BadInput(f"{question.origin} is far past the context limit. Shorten it.")
        answered = tokenizer([f"{question.prompt} {letter}" for letter in question.letters])["input_ids"]
        tokens, letters = answered[0][:-1], [ids[-1] for ids in answered]
        if any(ids[:-1] != tokens for ids in answered):
            raise BadInput("probes.multiple_choice: this tokenizer splits the letters unevenly. Use null.")
        if len(tokens) >= self._source.context_limit:
            raise BadInput(f"{question.origin} has {len(tokens)} tokens, past the context limit. Shorten it.")
        return tokens, letters, question.answer

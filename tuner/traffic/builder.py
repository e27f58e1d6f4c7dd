"""Prompts, to conversations whose requests the model can serve."""

import random
from collections.abc import Mapping

from servetune.runtime.base.notices import Notice
from servetune.runtime.chat.turns import Chat
from servetune.runtime.scheduling.request import Request
from servetune.tuner.traffic.conversation import Conversation, Part, Turn
from servetune.tuner.traffic.encoding import PromptEncoder, TextModel, check_fits
from servetune.tuner.traffic.prefixes import HashedBlocks
from servetune.tuner.traffic.prompt import Extras, Prompt
from servetune.tuner.traffic.sampling import own_settings, with_settings
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.traffic.turns import requests_of
from servetune.tuner.traffic.unused import FIRST_THINK_TIME, LABEL, NO_TURN_TO_WAIT_FOR, Unused


class ConversationBuilder:
    """For the prompts of one source, in their order, on which their random tokens and seeds depend."""

    def __init__(
        self,
        workload: WorkloadConfig,
        model: TextModel,
        seed: int,
        source: str,
        extras: Mapping[int, Extras],
        cap_key: str = "workload.max_tokens",
    ) -> None:
        self._workload, self._model, self._extras, self._cap_key = workload, model, extras, cap_key
        self._rng, self._unused, self._sampling = random.Random(seed), Unused(source), workload.sampling
        self._encoder = PromptEncoder(model, source, workload.chat_template)
        self._blocks = HashedBlocks(model.vocab_size, seed, self._unused)

    def conversation(self, opening: Prompt, time_scale: float) -> Conversation:
        prompts = requests_of(opening, self._workload.turns, self._unused)
        first = next(prompts)
        turns = [self._turn(first, [], 0)]
        for prompt in prompts:
            after_s = 0 if prompt.arrival_s is None else prompt.arrival_s - (opening.arrival_s or 0)
            turns.append(self._turn(prompt, turns, time_scale * after_s))
        if len(turns) == 1 and any(each.think_s for each in (first, *opening.turns)):
            self._unused.add(NO_TURN_TO_WAIT_FOR, "a think time", opening.number)
        elif first.think_s:
            self._unused.add(FIRST_THINK_TIME, "a think time", opening.number)
        return Conversation(tuple(turns), opening.answer)

    def notices(self) -> list[Notice]:
        return [*self._unused.notices(), *self._encoder.notices()]

    def _turn(self, prompt: Prompt, earlier: list[Turn], after_opening_s: float) -> Turn:
        workload, model = self._workload, self._model
        max_tokens = min(prompt.max_tokens or workload.max_tokens, workload.max_tokens)
        extras = None if prompt.row is None else self._extras.get(prompt.row)
        parts = self._parts(prompt, extras, max_tokens, earlier)
        whole = parts.pop() if len(parts) == 1 else []
        assert isinstance(whole, list)
        seed = (earlier[0].request.seed + len(earlier)) % 2**63 if earlier else self._rng.getrandbits(63)
        runs_to_its_cap = workload.ignore_eos or isinstance(prompt.content, int)
        request = Request(
            whole, max_tokens, frozenset() if runs_to_its_cap else model.stop_tokens, seed, self._sampling
        )
        row = extras.settings if extras and workload.row_sampling else ()
        own = own_settings(row, prompt, workload, self._unused) if row else {}
        think_s = workload.think_time_s if prompt.think_s is None else prompt.think_s
        request = with_settings(request, own, model.stop_tokens)
        turn = Turn(request, tuple(parts), think_s, after_opening_s, own, (prompt.source, prompt.number))
        check_fits(prompt.origin, turn.longest_prompt(earlier), max_tokens, model, self._cap_key)
        return turn

    def _parts(
        self, prompt: Prompt, extras: Extras | None, max_tokens: int, earlier: list[Turn]
    ) -> list[Part]:
        if not isinstance(prompt.content, int):
            if extras and extras.hash_ids is not None and self._workload.hash_ids:
                self._unused.add(LABEL, "hash_ids", prompt.number)
            if earlier and isinstance(prompt.content, Chat):
                return self._encoder.parts(prompt, max_tokens)
            return [self._encoder.token_ids(prompt, max_tokens)]
        tokens = self._made_up(prompt, prompt.content, extras, max_tokens)
        if not earlier or prompt.is_whole:
            return [tokens]
        before = earlier[-1]
        return [*(before.parts or [before.request.prompt]), len(earlier) - 1, tokens]

    def _made_up(self, prompt: Prompt, length: int, extras: Extras | None, max_tokens: int) -> list[int]:
        workload, length = self._workload, min(length, self._workload.prompt_tokens)
        check_fits(prompt.origin, length, max_tokens, self._model, prompt_key="workload.prompt_tokens")
        tokens = self._rng.choices(range(self._model.vocab_size), k=length)
        if extras and extras.hash_ids is not None and workload.hash_ids:
            block = workload.hash_block or extras.hash_block
            shared = self._blocks.start_of(prompt, extras.hash_ids, block, length)
            tokens[: len(shared)] = shared
        return tokens

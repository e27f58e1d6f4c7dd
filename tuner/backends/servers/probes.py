"""A server's accuracy, after the clock has stopped."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.tuner.analysis.accuracy import marked
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.backends.servers.client_pool import ClientPool
from servetune.tuner.backends.servers.clients import Clients, Schedule
from servetune.tuner.backends.servers.endpoint import ServerFault
from servetune.tuner.base.identity import identity
from servetune.tuner.config.precision import precision_of
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import ServingService
from servetune.tuner.processes.worker import Worker
from servetune.tuner.traffic.evals import Eval
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.measurement import Answer, Measurement, RequestRecord
from servetune.tuner.trials.trial import Trial


class ServerProbes:
    """They run once for each precision, since no other setting changes the model."""

    def __init__(self, own_eval: Eval | None, expected: Sequence[RequestRecord]) -> None:
        self._eval, self._expected = own_eval, expected
        self._found: dict[str, tuple[tuple[Answer, ...], dict[str, float]]] = {}

    async def added_to(self, run: Measurement, pool: ClientPool, clients: Clients) -> Measurement:
        precision, notes = identity(precision_of(clients.config)), list[Notice]()
        if precision in self._found:
            answers, figures = self._found[precision]
        else:
            answers, notes = await _eval_answers(pool, clients, self._eval) if self._eval else ((), notes)
            figures = {"logit_agreement": await _agreement(clients, self._expected)} if self._expected else {}
            self._found[precision] = tuple(Answer(answer.correct) for answer in answers), figures
        return replace(run, answers=answers, figures=run.figures | figures, notes=(*run.notes, *notes))


async def _eval_answers(
    pool: ClientPool, clients: Clients, own_eval: Eval
) -> tuple[tuple[Answer, ...], list[Notice]]:
    """A request that fails says nothing of the model, so it is not counted as wrong."""
    config = clients.config
    at_once = min(config.workload.concurrency, config.engine.max_batch)
    try:
        exchanges, _ = await pool.run(clients, own_eval.conversations, Schedule(at_once), lambda _: None)
    except ServerFault as fault:
        raise ServerFault(f"in the eval, {fault}") from None
    records = [exchange.record for exchange in exchanges]
    for record, conversation in zip(records, own_eval.conversations, strict=True):
        if record.failure:
            source, number = conversation.turns[0].row
            raise ServerFault(f"the eval's request from {source} {number} failed: {record.failure}")
    return marked(own_eval, records, [record.text or "" for record in records])


def unquantized_answers(config: Config, wanted_device: str) -> Sequence[RequestRecord]:
    """The model's greedy ones, from our runtime. That has ended, and freed its GPU, when this returns."""
    with closing(BuiltinBackend(Worker(config.kernel_cache), config.worker.timeout_s)) as backend:
        device = backend.claim_device(wanted_device).device_type
        dtype = config.model.dtype if device == config.device else "float32"
        plain = config.changed(
            {
                **{"device": device, "model.dtype": dtype, "kv.dtype": dtype, "model.quantization": "none"},
                **{
                    "draft.name": "none",
                    "arm.name": "aggregated",
                    "kv.prefix_cache": False,
                    "kv.pages": None,
                },
                **{"probes.logit_requests": 0, "probes.eval": None, "engine.prefill_graphs": []},
                "workload.requests": min(config.probes.logit_requests, config.workload.requests),
                **{"workload.temperature": 0.0, "workload.row_sampling": False, "workload.warm_up": 0},
                **{"workload.rate": None, "workload.replay": False, "workload.think_time_s": 0.0},
            }
        )
        try:
            backend.set_up(call_of(ServingService.load, plain))
        except BadInput as refusal:
            raise BadInput(
                f"probes.logit_requests: the unquantised model runs on our runtime, which refuses it. "
                f"Use probes.eval, or mend this: {refusal}"
            ) from None
        return succeeded(backend.measure(Trial(plain), lambda _: None), "The unquantised model").requests


async def _agreement(clients: Clients, expected: Sequence[RequestRecord]) -> float:
    """The server scores each answer as a prompt, and agrees where it has no likelier token."""
    agreed = count = 0
    for record in expected:
        tokens = record.prompt_token_ids + record.output_token_ids
        for own, top in (await _scores(clients, tokens))[len(record.prompt_token_ids) :]:
            agreed, count = agreed + (own >= top), count + 1
    return agreed / count


async def _scores(clients: Clients, tokens: list[int]) -> list[tuple[float, float]]:
    """For each token, its log-probability and that of the likeliest. The first has none."""
    body = {"model": clients.model, "prompt": tokens, "max_tokens": 1, "temperature": 0}
    status, reply = await clients.endpoint.post(
        "/v1/completions", body | {"echo": True, "logprobs": 1}, {}, clients.config.backend.timeout_s
    )
    try:
        logprobs: Any = reply["choices"][0]["logprobs"]
        places = range(1, len(tokens))
        own, top = logprobs["token_logprobs"], logprobs["top_logprobs"]
        return [(0.0, 0.0), *((float(own[i]), float(max(top[i].values()))) for i in places)]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerFault(
            f"it gives no logprobs for an echoed prompt (HTTP {status}), which probes.logit_requests needs. "
            "Use probes.eval"
        ) from None

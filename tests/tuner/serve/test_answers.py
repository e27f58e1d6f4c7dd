"""What the openai client gets from `servetune serve`, against transformers, in float32."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from running_server import eventually, running_server
from tiny_models import byte_tokenizer, random_prompts, reference_model, transformers_greedy

DRAFT = "draft.path={heads}/gqa"
SETUPS = {
    "plain": [],
    "drafts": [DRAFT],
    "roles and ranks": [DRAFT, "arm=disaggregated", "parallel.tp=2", "context.tp=1"],
    "attention dp": ["parallel.tp=2", "parallel.attention_dp=true"],
}
SAMPLED = [
    {"temperature": 1.5},
    {"temperature": 0.8, "top_p": 0.7, "presence_penalty": 1},
    {"top_k": 5, "frequency_penalty": 0.5},
    {"min_p": 0.2, "repetition_penalty": 1.3},
]

pytestmark = pytest.mark.thorough("drafts", "roles", "attention")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"serve {name}")) for name in SETUPS],
)
def server(request, checkpoints, tmp_path_factory):
    arguments = SETUPS[request.param]
    heads = request.getfixturevalue("heads") if DRAFT in arguments else None
    with running_server(
        tmp_path_factory.mktemp("server"),
        *(f"model.path={checkpoints('llama')}", "serve.name=tiny", "serve.context=256", "engine.max_batch=8"),
        *(argument.format(heads=heads) for argument in arguments),
        key="s3cret",
        forks=True,
    ) as running:
        running.has_draft = bool(heads)
        yield running
        running.wait_until_empty()
        running.process.terminate()
        assert running.process.wait(60) == 0, running.stderr
        assert "Traceback" not in running.stderr


@pytest.fixture
def reference(checkpoints):
    return reference_model(checkpoints("llama"))


def complete(server, prompt, max_tokens=24, **fields):
    fields = {"ignore_eos": True, "return_token_ids": True} | fields
    is_streamed = fields.pop("stream", False)
    return server.client.completions.create(
        model="tiny", prompt=prompt, max_tokens=max_tokens, stream=is_streamed, extra_body=fields
    )


def test_a_crowd_changes_neither_a_greedy_request_nor_a_seeded_one(server, reference):
    prompts = random_prompts(4)
    seeded = [
        partial(complete, server, p, seed=7, **fields) for p, fields in zip(prompts, SAMPLED, strict=True)
    ]
    alone = [send().choices[0] for send in seeded]
    with complete(server, [1], 250, n=2, stream=True, temperature=2) as others, ThreadPoolExecutor(8) as pool:
        next(others)
        greedy = [pool.submit(complete, server, prompt, temperature=0) for prompt in prompts]
        crowded = [pool.submit(send) for send in seeded]
        eventually(lambda: server.metric("num_requests_running") > 4)
        greedy, crowded = ([reply.result().choices[0] for reply in each] for each in (greedy, crowded))
    expected = transformers_greedy(reference, prompts, 24, stop_tokens=[259_999])
    assert [choice.token_ids for choice in greedy] == expected
    assert [choice.text for choice in greedy] == byte_tokenizer().backend_tokenizer.decode_batch(expected)
    assert crowded == alone
    assert all(choice.token_ids != tokens for choice, tokens in zip(alone, expected, strict=True))


def test_a_stream_joins_up_to_the_whole_answer(server):
    fields = {"prompt": ["Once", "Größe"], "n": 2, "seed": 1, "echo": True, "logprobs": 2, "temperature": 2}
    stop = complete(server, **fields).choices[0].text[12:14]
    whole = complete(server, **fields, stop=stop)
    *chunks, last = complete(server, **fields, stop=stop, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].finish_reason == "stop"
    assert len({choice.text for choice in whole.choices}) == 4
    assert last.usage == whole.usage
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert [at for part in own for at in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert own[-1].finish_reason == choice.finish_reason


def test_echoed_logprobs_are_transformers(server, reference):
    prompts = [list(range(40, 80)), list(range(40, 80)), [5]]
    reply = complete(server, prompts, 4, echo=True, logprobs=3, temperature=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        tokens = torch.tensor(prompt + choice.token_ids)
        expected = reference(tokens[None]).logits[0, :-1].log_softmax(-1).detach()
        first, *actual = choice.logprobs.token_logprobs
        likeliest = [list(top.values())[:3] for top in choice.logprobs.top_logprobs[1:]]
        assert first is None
        torch.testing.assert_close(
            torch.tensor(actual), expected.gather(1, tokens[1:, None])[:, 0], atol=1e-3, rtol=0
        )
        torch.testing.assert_close(torch.tensor(likeliest), expected.topk(3).values, atol=1e-3, rtol=0)
        assert actual[-4:] == [
            top[0] for top in likeliest[-4:]
        ]  # exactly, or lm-eval would not call it greedy


def test_a_chat_gets_the_answer_to_its_templates_prompt(server, reference):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]
    tokenizer = byte_tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    (expected,) = transformers_greedy(reference, [prompt], 12, stop_tokens=[256])
    fields = {"model": "tiny", "messages": messages, "max_completion_tokens": 12, "temperature": 0}
    reply = server.client.chat.completions.create(**fields, logprobs=True, top_logprobs=2)
    assert reply.choices[0].message.content == tokenizer.backend_tokenizer.decode(expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(expected))
    for entry in reply.choices[0].logprobs.content:
        assert (entry.bytes, len(entry.top_logprobs)) == (entry.top_logprobs[0].bytes, 2)
    with server.client.chat.completions.stream(**fields) as stream:
        *_, done = (event for event in stream if event.type == "chunk")
    assert done.snapshot.choices[0].message.content == reply.choices[0].message.content


def test_usage_and_metrics_count_cached_tokens_and_drafts(server):
    names = ["prefix_cache_hits_total", "prefix_cache_queries_total", "generation_tokens_total"]
    names += ["time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]
    names += [f"spec_decode_num_{n}_total" for n in ("drafts", "accepted_tokens")] * server.has_draft
    server.wait_until_empty()
    before = list(map(server.metric, names))
    replies = [complete(server, [9] * 40, temperature=0, cache_salt=salt) for salt in "aab"]
    counted = [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 32, 0]
    assert counted[:5] == [32, 120, 72, 3, 3]
    if server.has_draft:
        drafts = [reply.metrics["speculative_decoding"] for reply in replies]
        assert drafts[0] == drafts[1] == drafts[2]
        assert counted[5:] == [3 * drafts[0]["num_spec_steps"], 3 * drafts[0]["num_accepted_draft_tokens"]]
        assert 24 <= 1 + sum(counted[5:]) / 3 <= 24 + 3


def test_clients_that_go_away_free_their_pages(server):
    server.wait_until_empty()
    before = server.metric("generation_tokens_total")
    with complete(server, [1, 2, 3], 250, n=20, stream=True) as stream:
        next(stream)
        eventually(lambda: server.metric("kv_pages_used") and server.metric("num_requests_waiting"))
    server.wait_until_empty()
    assert server.metric("generation_tokens_total") - before < 20 * 250 / 2

"""What every architecture in the table must do."""

import pytest
import torch

from servetune.runtime.engine.builder import EngineBuilder, build_engine
from servetune.runtime.engine.spec import EngineSettings, EngineSpec, GemmSpec, ModelSpec
from servetune.runtime.models.source import FAMILIES
from servetune.runtime.models.teacher_forcing import run_over
from tiny_models import generate, load, make_engine, random_prompts, reference_model, transformers_greedy

PROMPTS = random_prompts(3, longest=20)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_model_serves_from_a_spec(model_type, checkpoints, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    path = str(checkpoints(model_type))
    spec = EngineSpec(ModelSpec(path), EngineSettings(context=32, graph_sizes=(4,)))
    assert generate(build_engine(spec), PROMPTS, 8) == transformers_greedy(reference_model(path), PROMPTS, 8)


@pytest.mark.parametrize("quantization", ["fp8", "mxfp8"])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_quantised_model_matches_its_outline(model_type, quantization, checkpoints, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    builder = EngineBuilder(
        ModelSpec(str(checkpoints(model_type)), quantization=quantization, random_weights=True)
    )
    model, source = builder.model, builder.source
    outline, size = source.outline(source.placement(torch.float32, torch.device("meta"), quantization))
    assert (outline.kv_groups, outline.gemms()) == (model.kv_groups, model.gemms())
    assert size > sum(shape.matrix_bytes * count for shape, count in model.gemms().items()) > 0
    tokens = torch.tensor([[1, 2, 3]], dtype=torch.int32)
    hidden, taps = run_over(model, tokens, builder.gemms(GemmSpec()).eager, model.dtype, taps=(0, 2))
    assert [tensor.shape for tensor in (hidden, *taps)] == [(1, 3, source.config.hidden_size)] * 3
    assert torch.equal(taps[0][0], model.embedding(tokens[0]))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_wanted_tokens_get_what_they_get_among_all(model_type, checkpoints, device):
    engine = make_engine(model := load(checkpoints(model_type), device))
    slots, starts, wanted = (torch.tensor(each, device=device).int() for each in ([0], [0, 4], [3, 1]))
    engine.table.tokens[0, :4] = torch.arange(4)
    step = engine.table.batch(slots, starts, 4, 0), engine.kv, engine.gemms.eager
    for taps in [(1,), (model.kv_groups["target"].layers,)]:
        (hidden, tapped), narrowed = model.forward(*step, taps), model.forward(*step, taps, wanted)
        torch.testing.assert_close(narrowed, (hidden[wanted], tapped), atol=1e-4, rtol=1e-4)

"""What every drafter in the table must do. Those that need a head get the tiny one."""

from dataclasses import replace

import pytest

from folders import ROOT
from servetune.runtime.drafts.base import drafter_module
from servetune.runtime.drafts.table import DRAFTERS, DraftSpec
from servetune.runtime.engine.builder import EngineBuilder
from servetune.runtime.engine.spec import EngineSettings, EngineSpec, KVSpec, ModelSpec
from servetune.runtime.weights.shards import Placement
from tiny_heads import PROMPTS
from tiny_models import REPETITIVE, generate, serve


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafter_changes_no_token_and_matches_its_outline(name, checkpoints, heads, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert (ROOT / f"conf/draft/{name}.yaml").is_file()
    draft = DraftSpec(name, str(heads / ("mha" if name == "mha" else "gqa")))
    target = checkpoints(REPETITIVE if name == "ngram" else "llama")
    plain = EngineSpec(ModelSpec(str(target)), EngineSettings(context=64, graph_sizes=(2, 16)))
    builder = EngineBuilder(plain.model)
    expected = generate(builder.build(plain)[0], PROMPTS, 24)
    for length, unified in ((1, False), (4, True)):
        settings = replace(plain.settings, draft_length=length)
        engine, _ = builder.build(replace(plain, settings=settings, draft=draft, kv=KVSpec(unified=unified)))
        requests = serve(engine, PROMPTS, 24)
        assert [request.output for request in requests] == expected
        assert 0 < max(one.accepted for request in requests for one in request.rounds) <= length

    outline = drafter_module(draft).outline(draft, builder.source.config)
    groups, _ = outline(Placement(builder.model.dtype, builder.model.device))
    assert groups == builder.drafter(draft).kv_groups

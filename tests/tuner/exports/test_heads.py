"""A head in the form that the engines load, and what each of them is told about it."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

from servetune.runtime.base.errors import BadInput
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS, checked_version, export_for
from servetune.tuner.exports.heads import Head, servable_head

TAPS = "eagle_aux_hidden_state_layer_ids"
BOTH = {TAPS: [1, 2, 4], "eagle_config": {TAPS: [0, 1, 3]}}


@pytest.fixture
def servable(configs):
    for folder in ("model", "head"):
        Path(folder).mkdir()
    Path("head/model.safetensors").write_text("weights")

    def make(stored, *overrides, model=None):
        Path("model/config.json").write_text(json.dumps(model or {"num_hidden_layers": 32}))
        Path("head/config.json").write_text(json.dumps(stored))
        shutil.rmtree("copy", ignore_errors=True)
        head = servable_head(
            configs("model.path=model", "draft.path=head", *overrides)[0], Path("copy"), None
        )
        assert Path(head.path, "model.safetensors").read_text() == "weights"
        return Path(head.path).name, head.taps, json.loads(Path(head.path, "config.json").read_text())

    return make


def test_a_head_is_copied_unless_it_names_its_taps_in_both_spellings(servable):
    assert servable(BOTH) == ("head", (1, 2, 4), BOTH)
    assert (
        servable({TAPS: [1, 2, 4]})
        == servable({"eagle_config": {TAPS: [0, 1, 3]}})
        == ("copy", (1, 2, 4), BOTH)
    )
    assert servable({}, "draft.layer_ids=[1,2,4]") == ("copy", (1, 2, 4), BOTH)


@pytest.mark.parametrize(
    ("head", "model", "taps"),
    [
        ({}, {"num_hidden_layers": 32}, [2, 16, 29]),
        ({}, {"model_type": "minimax_m3_vl", "text_config": {"num_hidden_layers": 60}}, [2, 30, 57]),
        ({"speculators_model_type": "eagle3"}, {"num_hidden_layers": 36}, [2, 18, 33]),
    ],
)
def test_default_taps_are_written_out(head, model, taps, servable):
    written = head | {TAPS: taps, "eagle_config": {TAPS: [tap - 1 for tap in taps]}}
    assert servable(head, model=model) == ("copy", tuple(taps), written)


@pytest.mark.parametrize(
    ("stored", "written"),
    [
        ("LlamaForCausalLM", "LlamaForCausalLMEagle3"),
        ("LlamaForCausalLMEagle3", "LlamaForCausalLMEagle3"),
        ("Eagle3Speculator", "Eagle3Speculator"),
    ],
)
def test_a_llama_head_gets_the_class_name_that_sglang_knows(stored, written, servable):
    assert servable(BOTH | {"architectures": [stored]})[2]["architectures"] == [written]


@pytest.fixture
def export(configs):
    def make(name, version=None, **head):
        (config,) = configs("draft.path=org/head", "model.revision=abc")
        deployment = Deployment(config, Head("org/head", None, **head), "none")
        return export_for(EXPORTERS[name], deployment, Version(version or str(EXPORTERS[name].newest)))

    return make


def test_vllm_fits_the_context_to_its_pool(export):
    found = export("vllm", "0.26.0")
    assert found.programs[0].settings["max-model-len"] == -1
    assert "max-model-len" in str(found.caveats)


def test_sglang_is_allowed_a_short_head_and_named_what_it_ignores(export):
    found = export("sglang", norms=("norm_before_residual",))
    assert found.programs[0].environment == {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    assert "norm_before_residual" in str(found.caveats)
    assert "norm_before_residual" not in str(export("sglang", norms=("fc_norm",)).caveats)
    with pytest.raises(BadInput, match=r"Use 0\.5\.20 or newer"):
        checked_version(EXPORTERS["sglang"], "0.5.19", "export.version")


@pytest.mark.parametrize("norms", [("fc_norm",), ("norm_output",), ("fc_norm", "norm_output")])
def test_trtllm_1_2_is_refused_a_head_that_it_would_misread(norms, export):
    with pytest.raises(BadInput, match=f"cannot serve a head with {norms[0]}"):
        export("trtllm", "1.2.1", norms=norms)
    (program,) = export("trtllm", "1.3.0rc5", norms=norms).programs
    assert program.settings["speculative_config"]["allow_advanced_sampling"] is True


def test_a_refused_export_leaves_no_head(modelled, servetune, servable):
    servable({"fc_norm": True})
    modelled("measure", "model.path=model", "draft=eagle3", "draft.path=head", "out=run")
    refused = servetune("export", "export.from=run", "export.target=trtllm", "export.version=1.2", "out=x")
    refused.assert_refused("fc_norm")
    assert not Path("x").exists()


def test_the_commits_that_were_measured_are_exported(export, modelled, servetune):
    vllm, sglang, trtllm = (export(name, revision="def") for name in ("vllm", "sglang", "trtllm"))
    assert [found.programs[0].settings["revision"] for found in (vllm, sglang, trtllm)] == ["abc"] * 3
    assert vllm.programs[0].settings["speculative-config"]["revision"] == "def"
    assert sglang.programs[0].settings["speculative-draft-model-revision"] == "def"
    assert "not def" in str(trtllm.caveats)

    modelled.set(commit="c0ffee")
    modelled("measure", "out=run")
    for out, more, revision in (("same", [], "c0ffee"), ("other", ["model.path=org/other"], None)):
        assert servetune("export", "export.from=run", "export.target=vllm", *more, f"out={out}").code == 0
        assert yaml.safe_load(Path(out, "vllm.yaml").read_text()).get("revision") == revision

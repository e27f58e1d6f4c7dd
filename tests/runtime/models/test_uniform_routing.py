from servetune.runtime.models import mlp
from servetune.runtime.tools.uniform_routing import route_uniformly
from tiny_models import load, make_engine, save_tiny_checkpoint, serve


def test_a_prompt_spreads_over_all_experts(monkeypatch, tmp_path, device):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 6, "num_experts": 16, "vocab_size": 2048}
    save_tiny_checkpoint("qwen3_moe", tmp_path, **sizes)
    model, group, groups = load(tmp_path, device, random_seed=0), mlp.group, []
    monkeypatch.setattr(mlp, "group", lambda *given: groups.append(group(*given)) or groups[-1])

    def busiest_over_mean():
        groups.clear()
        serve(make_engine(model, context=201), [list(range(200))], 1)
        whole_prompts = groups[:-1]  # the last layer routes the last token alone
        return max(each.counts.max() / each.counts.float().mean() for each in whole_prompts)

    assert busiest_over_mean() > 3
    route_uniformly(model)
    assert busiest_over_mean() < 1.8

"""The eval that a config names."""

from servetune.runtime.weights.text import ModelText
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.evals import Eval, load_eval


def eval_of(config: Config, model: ModelText) -> Eval | None:
    probes = config.probes
    if not probes.eval:
        return None
    return load_eval(probes.eval, probes.scorer, probes.eval_max_tokens, config.workload, model)

"""What a user should know about a config that is about to run."""

from collections.abc import Iterator

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE
from servetune.tuner.traffic.workloads import has_made_up_prompts


def notices_on(given: GivenConfig, config: Config) -> Iterator[Notice]:
    backend = config.backend
    if config.gemm.backend != given.as_given("gemm.backend"):
        yield f"{BACKEND_VARIABLE} sets gemm.backend to {config.gemm.backend}."
    if config.fault != "none":
        yield f"fault={config.fault} is injected. These figures show a deliberate defect."
    if config.fault == "stale_draft_page" and not (config.kv.prefix_cache and config.draft.tokens):
        yield "That defect shows only in a run that has a draft and kv.prefix_cache=true."
    if config.fault == "paused_draft_kv" and not (config.draft.has_a_head and 0 in config.draft.lengths):
        yield "That defect shows only in a run that has a head, and a draft.schedule with a length of 0."
    yield from _on_the_draft(given, config)
    for key in () if config.probes.eval else given.changed_keys(("probes.scorer", "probes.eval_max_tokens")):
        yield RunWarning("no_effect", f"{key} has no effect without a file at probes.eval.")
    if (config.model.quantization, config.gemm.activations) == ("fp8", "mxfp8"):
        yield RunWarning("no_effect", "gemm.activations has no effect on FP8 weights, whose inputs are FP8.")
    keeps_its_cache = backend.base == "stock" and DIALECTS[backend.name].takes_cache_salt
    if keeps_its_cache and given.as_given("kv.prefix_cache") is False and not backend.own_prefix_cache:
        yield RunWarning(
            "no_effect",
            "kv.prefix_cache=false keeps the requests from sharing prefixes, but backend.base=stock leaves "
            "the engine's own cache on, in an export too. Turn that off in backend.args.",
        )


def _on_the_draft(given: GivenConfig, config: Config) -> Iterator[Notice]:
    draft = config.draft
    may_try_ngrams = given.as_given("draft.name") == "auto" or "draft" in config.search.space
    if draft.name != "ngram" and not may_try_ngrams:
        for key in given.changed_keys(("draft.min_match", "draft.max_match")):
            yield RunWarning("no_effect", f"{key} has no effect without draft=ngram.")
    if draft.name == "ngram" and draft.kv != "separate":
        yield RunWarning("no_effect", "draft.kv has no effect with draft=ngram, which keeps no KV.")
    if draft.name == "ngram" and (config.model.random_weights or has_made_up_prompts(config.workload)):
        yield RunWarning(
            "made_up_text",
            "With random weights or random prompts, a model often repeats itself. N-gram drafts then accept "
            "more or less than they would on your traffic. Use real weights and real prompts.",
        )

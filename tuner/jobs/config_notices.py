"""What a user should know about a config that is about to run."""

from collections.abc import Iterator

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE
from servetune.tuner.jobs.invocation import Invocation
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


def on_capacity_keys(invocation: Invocation, config: Config, is_study: bool) -> Iterator[Notice]:
    """A saved config holds them whatever runs it, so of most only the typed ones are named."""
    workload, typed = config.workload, invocation.typed_keys
    unused: dict[str, str] = {}
    if not (is_study and config.seeks_capacity):
        keys = {key for key in typed if key.startswith(("capacity.", "cost.gpu_hour"))}
        keys -= {"capacity.attainment"} if is_study and config.goodput.is_set else set()
        unused = dict.fromkeys(sorted(keys), "outside `capacity` and `tune search.objective=capacity`")
        if workload.burstiness != 1 and workload.is_closed_loop:
            unused["workload.burstiness"] = "without workload.rate"
    else:
        if "workload.concurrency" in typed and workload.is_closed_loop:
            unused["workload.concurrency"] = "on a capacity. With a workload.rate to start from, it is a cap"
        if config.gates.max_failed_requests:
            unused["gates.max_failed_requests"] = "on a capacity, where a failed request is a miss"
        if "capacity.trial_requests" in typed and invocation.command != "tune":
            unused["capacity.trial_requests"] = "outside `tune`"
    if config.cost.gpus > 1 and not config.backend.url:
        unused["cost.gpus"] = "without backend.url, since the GPUs are counted from the layout"
    yield from (RunWarning("no_effect", f"{key} has no effect {where}.") for key, where in unused.items())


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

"""What a user should know about a config that is about to run."""

from collections.abc import Iterator

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE


def notices_on(given: GivenConfig, config: Config) -> Iterator[Notice]:
    backend = config.backend
    if config.gemm.backend != given.as_given("gemm.backend"):
        yield f"{BACKEND_VARIABLE} sets gemm.backend to {config.gemm.backend}."
    if config.fault != "none":
        yield f"fault={config.fault} is injected. These figures show a deliberate defect."
    if config.fault == "stale_draft_page" and not (config.kv.prefix_cache and config.draft.tokens):
        yield "That defect shows only in a run that has a draft and kv.prefix_cache=true."
    if (config.model.quantization, config.gemm.activations) == ("fp8", "mxfp8"):
        yield RunWarning("no_effect", "gemm.activations has no effect on FP8 weights, whose inputs are FP8.")
    keeps_its_cache = backend.base == "stock" and DIALECTS[backend.name].takes_cache_salt
    if keeps_its_cache and given.as_given("kv.prefix_cache") is False and not backend.own_prefix_cache:
        yield RunWarning(
            "no_effect",
            "kv.prefix_cache=false keeps the requests from sharing prefixes, but backend.base=stock leaves "
            "the engine's own cache on, in an export too. Turn that off in backend.args.",
        )

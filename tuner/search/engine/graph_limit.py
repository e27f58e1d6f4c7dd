"""A live trial runs on its server's CUDA graphs, so its export must ask for those graphs too.

vLLM ends its own list at twice the tokens of its largest decode batch. Under a low batch limit, a fresh start
would therefore run every prefill chunk without a graph, which can cost all of the goodput.
"""

from dataclasses import replace

from servetune.tuner.backends.base import Backend
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.settings import Settings
from servetune.tuner.trials.trial import SharedServer

_FLAG = "max-cudagraph-capture-size"
WHY_PINNED = (
    "With a lower batch limit or draft length, vLLM would capture fewer CUDA graphs than a live trial's "
    f"server had. Such a trial therefore sets {_FLAG} as well."
)


def with_its_servers_graphs(
    settings: Settings, config: Config, server: SharedServer, backend: Backend
) -> Settings:
    """vLLM's own argument code tells whether the flag is needed, and allowed beside the others."""
    if not server.limits:
        return settings
    own, servers = backend.graph_tokens(settings.applied_to(config)), backend.graph_tokens(server.config)
    if not (own and servers and own < servers):
        return settings
    pinned = replace(settings, pinned={**settings.pinned, f"backend.args.{_FLAG}": servers})
    # It refuses the flag beside a list of sizes, and a low token budget overrules it.
    has_an_effect = (backend.graph_tokens(pinned.applied_to(config)) or 0) > own
    return pinned if has_an_effect else settings

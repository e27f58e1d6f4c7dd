"""vLLM's rule for its largest CUDA graph, and the answers that our plugin would give from it."""

import json
import sys

from servetune.vllm_plugin.limits import SEQUENCES, TOKENS
from servetune.vllm_plugin.names import ANSWER_MARK


def graph_tokens(settings):
    """None if the flags disagree."""
    tokens, given = int(settings.get(TOKENS, 8192)), int(settings.get("max-cudagraph-capture-size", 0))
    if sizes := json.loads(settings.get("compilation-config", "{}")).get("cudagraph_capture_sizes"):
        largest = max(size for size in sizes if size <= tokens)
        return largest if given in (0, largest) else None
    return min(given or min(2 * int(settings.get(SEQUENCES, 1024)), 512), tokens)


def answer_questions(parser, settings_of):
    print(ANSWER_MARK + json.dumps(list(parser._option_string_actions)), flush=True)
    for line in sys.stdin:
        largest = graph_tokens(settings_of(parser.parse_args(json.loads(line))))
        answer = {"graph_tokens": largest} if largest else {"refusal": "the graph sizes disagree"}
        print(ANSWER_MARK + json.dumps(answer), flush=True)

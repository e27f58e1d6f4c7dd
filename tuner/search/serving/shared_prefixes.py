"""How much of a run's prompts a prefix cache could have served."""

from collections.abc import Sequence

from servetune.tuner.trials.measurement import RequestRecord


def reusable_share(requests: Sequence[RequestRecord], page_size: int) -> float:
    """The share of prompt tokens in whole pages that an earlier request, or its answer, also began with."""
    seen: set[int] = set()
    reused = 0
    for request in sorted(requests, key=lambda request: request.sent_s):
        tokens, prefix = request.prompt_token_ids + request.output_token_ids, 0
        for end in range(page_size, len(tokens) + 1, page_size):
            prefix = hash((prefix, *tokens[end - page_size : end]))
            if prefix in seen and end < len(request.prompt_token_ids):  # the last token is always computed
                reused += page_size
            seen.add(prefix)
    return reused / sum(len(request.prompt_token_ids) for request in requests)

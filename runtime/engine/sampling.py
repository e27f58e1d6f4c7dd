"""Choosing tokens on the device, with no host round trip."""

import torch

from servetune.runtime.engine.spec import Sampling


def sample(logits: torch.Tensor, uniforms: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Inverts each row's distribution at its uniform draw from [0, 1)."""
    shifted = logits.float() - logits.amax(-1, keepdim=True)  # a tiny temperature cannot overflow this
    probabilities = torch.softmax(shifted / sampling.temperature, dim=-1)
    order = None
    if sampling.top_p < 1:
        probabilities, order = probabilities.sort(descending=True, stable=True)
        mass_before = probabilities.cumsum(-1) - probabilities
        probabilities = probabilities.masked_fill(mass_before >= sampling.top_p, 0.0)
    cumulative = probabilities.cumsum(-1)
    # A parallel scan is not exactly monotonic, so a binary search could land on an excluded token.
    reached = (cumulative >= uniforms[:, None] * cumulative[:, -1:]) & (probabilities > 0)
    chosen = reached.byte().argmax(-1, keepdim=True)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]

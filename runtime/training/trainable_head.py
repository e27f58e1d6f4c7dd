"""An EAGLE3 head as a torch module, unrolled over whole sequences. Its tensors are named as stored."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from servetune.runtime.drafts.head_files import LAYER
from servetune.runtime.drafts.head_keys import default_taps, with_taps
from servetune.runtime.models.attention import head_dim, rope_frequencies


def head_config(target: Any, kv_heads: int, draft_vocab_size: int) -> dict[str, Any]:
    """config.json for a Llama layer as wide as the target's."""
    layers = target.num_hidden_layers
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": getattr(target, "dense_intermediate_size", target.intermediate_size),
        "num_attention_heads": target.num_attention_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim(target),
        "hidden_act": "silu",
        "rms_norm_eps": target.rms_norm_eps,
        "rope_theta": float(target.rope_parameters["rope_theta"]),
        "max_position_embeddings": target.max_position_embeddings,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "fc_norm": True,
        "norm_output": True,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    return with_taps(config, sorted(min(max(tap, 0), layers) for tap in default_taps(layers)))


class TrainableHead(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, width, self._dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = (config[f"num_{kind}_heads"] * self._dim for kind in ("attention", "key_value"))
        self._rope = {"rope_type": "default", "rope_theta": config["rope_theta"]}

        def norm() -> nn.RMSNorm:
            return nn.RMSNorm(hidden, config["rms_norm_eps"])

        def projections(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{name}_proj": nn.Linear(*io, bias=False) for name, io in shapes.items()})

        self.fc_norm = nn.ModuleList(norm() for _ in range(3))
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = norm(), norm(), norm()
        self.self_attn = projections(
            q=(2 * hidden, queries), k=(2 * hidden, keys), v=(2 * hidden, keys), o=(queries, hidden)
        )
        self.mlp = projections(gate=(hidden, width), up=(hidden, width), down=(width, hidden))
        self.norm = norm()

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        outside = ("fc", "norm")
        return {
            name if name.startswith(outside) else f"{LAYER}.{name}": t
            for name, t in self.state_dict().items()
        }

    def forward(
        self, taps: Sequence[torch.Tensor], embedded: torch.Tensor, steps: int
    ) -> Iterator[torch.Tensor]:
        """Yields each draft step's [rows, length, hidden] output. At step j, slot i predicts token i + j + 2.

        A slot attends causally to step 0's keys, and to its own keys from the later steps, which is what
        it sees when it serves.
        """
        rows, length, _ = embedded.shape
        positions = torch.arange(length, device=embedded.device)
        frequencies = rope_frequencies(self._rope, self._dim).to(embedded.device, non_blocking=True)
        normed_taps = [norm(tap.float()) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        carried = self.fc(torch.cat(normed_taps, dim=-1)).float()
        embedded = self.input_layernorm(embedded.float())
        keys, values, visible = [], [], [positions[:, None] >= positions]
        for step in range(steps):
            inputs = torch.cat([embedded.roll(-step - 1, 1), self.hidden_norm(carried)], dim=-1)
            q, k, v = (
                self.self_attn[f"{name}_proj"](inputs).view(rows, length, -1, self._dim).transpose(1, 2)
                for name in "qkv"
            )
            angles, group = (positions + step)[:, None] * frequencies, q.shape[1] // k.shape[1]
            keys.append(_rotated(k, angles).repeat_interleave(group, 1))
            values.append(v.repeat_interleave(group, 1))
            attended = nn.functional.scaled_dot_product_attention(
                _rotated(q, angles), torch.cat(keys, 2), torch.cat(values, 2), torch.cat(visible, 1)
            )
            visible.append(positions[:, None] == positions)
            carried = carried + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
            normed = self.post_attention_layernorm(carried)
            gated = nn.functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
            carried = self.norm(carried + self.mlp["down_proj"](gated))
            yield carried


def _rotated(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

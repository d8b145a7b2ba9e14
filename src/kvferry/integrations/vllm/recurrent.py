"""Splits a recurrent layer's state, as vLLM keeps it, into heads.

Tensor parallelism shards the state by head. Once every head has its number in the whole model,
the state can move between servers whose TP sizes differ.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from kvferry.integrations.vllm.sharding import Sharding

_MAMBA_2, _GATED_DELTA = "MambaMixer2", "QwenGatedDeltaNetAttention"
_ROW_BYTES = 512

Parts = dict[str, tuple[Tensor, int]]
"""A layer's buffers by name. Each is a view as `[block, head, row, dim]`, with the index of its
first head in the whole model."""


def state_by_heads(class_name: str, tensors: Sequence[Tensor], sharding: Sharding) -> Parts | None:
    """Split the state of Mamba-2 or of Qwen's gated delta rule. Return None for any other layer.

    The convolution's channels are three sections, (x, B, C) or (q, k, v), and each rank has a share
    of every section. Other layers have states of the same shapes with other sections, so the layer
    is recognised by its class and not by its shapes.
    """
    if class_name not in (_MAMBA_2, _GATED_DELTA) or [each.dim() for each in tensors] != [3, 4]:
        return None
    tp_rank, dim_first = sharding.tp_rank, sharding.is_conv_dim_first
    conv, recurrent = tensors
    _, num_heads, value_dim, key_dim = recurrent.shape
    channel_axis = 1 if dim_first else 2
    num_keys, rest = divmod(conv.shape[channel_axis] - num_heads * value_dim, 2 * key_dim)
    if rest or num_keys < 1:
        return None
    first_key = 0 if class_name == _MAMBA_2 and sharding.has_one_group else tp_rank * num_keys
    keys, values = (num_keys, key_dim, first_key), (num_heads, value_dim, tp_rank * num_heads)
    sections = {"x": values, "b": keys, "c": keys}
    if class_name == _GATED_DELTA:
        sections = {"q": keys, "k": keys, "v": values}
    parts, start = {"recurrent": (recurrent, tp_rank * num_heads)}, 0
    for name, (count, width, first_head) in sections.items():
        heads = conv.narrow(channel_axis, start, count * width).unflatten(channel_axis, (count, -1))
        view = heads.flatten(2).unsqueeze(2) if dim_first else heads.transpose(1, 2)
        parts[f"conv_{name}"], start = (view, first_head), start + count * width
    return parts


def state_as_a_whole(tensors: Sequence[Tensor], head: int, sharding: Sharding) -> Parts:
    """Describe each tensor as a single head with the index `head`, without looking inside it.

    The buffers' names include `VLLM_SSM_CONV_STATE_LAYOUT`, so that servers which differ in that
    setting refuse each other.
    """
    parts = {}
    for index, tensor in enumerate(tensors):
        width = math.gcd(tensor[0].numel(), _ROW_BYTES // tensor.itemsize)
        name = f"{'ds' if sharding.is_conv_dim_first else 'sd'}_state_{index}"
        parts[name] = tensor.view(len(tensor), 1, -1, width), head
    return parts

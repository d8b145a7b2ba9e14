"""The attention function that transformers calls, and the check that a model suits it.

A forward pass is given one `Attention` object as a keyword argument, which transformers passes
down to the registered function. Layers call it in order, once each.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from kvferry.engine.model.batch import Batch, LayerPages
from kvferry.engine.model.facts import ModelFacts, unsupported
from kvferry.memory import Device

ATTENTION_NAME = "kvferry"

_IMPLEMENTED_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux"}
_IRRELEVANT_OPTIONS = {"position_ids", "cache_position", "use_cache", "logits_to_keep"}


class Attention(Protocol):
    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,  # [1, num_query_heads, num_tokens, head_dim]
        key: torch.Tensor,  # [1, num_heads, num_tokens, head_dim]
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """Returns [1, num_tokens, num_query_heads, head_dim]."""


class Kernels(Protocol):
    """One device's attention over one batch."""

    def attend(
        self,
        layer: LayerPages,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        softcap: float,  # scores are squashed to within this; 0 leaves them alone
        sink_logits: torch.Tensor | None,  # [num_query_heads]: a score that has no value
    ) -> torch.Tensor:
        """Write the new KV to its pages, then attend over the pages. Shapes are `Attention`'s."""


def kernels_for(device: Device) -> Callable[[Batch], Kernels]:
    """Imported here, because a build of torch for the CPU comes without Triton."""
    if device.is_cuda:
        from kvferry.engine.model.cuda.attention import CudaKernels

        return CudaKernels
    from kvferry.engine.model.cpu.attention import CpuKernels

    return CpuKernels


class PagedAttention:
    """The `Attention` of one step."""

    def __init__(self, layers: list[LayerPages], kernels: Kernels) -> None:
        self._layers = iter(layers)
        self._kernels = kernels

    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
        scale = options.get("scaling") or query.shape[3] ** -0.5
        softcap = options.get("softcap") or 0
        return self._kernels.attend(
            next(self._layers), query, key, value, scale, float(softcap), options.get("s_aux")
        )


class AttentionCheck:
    """An `Attention` that computes nothing, and refuses what `PagedAttention` would get wrong."""

    def __init__(self, facts: ModelFacts) -> None:
        self._name = facts.name
        self._groups = {layer: group for group in facts.groups for layer in group.layers}
        self._num_calls = 0

    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if reason := self._refusal(module, key, value, options):
            raise unsupported(self._name, reason)
        self._num_calls += 1
        return torch.zeros_like(query).transpose(1, 2).contiguous()

    def finish(self) -> None:
        if self._num_calls != len(self._groups):
            reason = f"only {self._num_calls} of its {len(self._groups)} layers use plain attention"
            raise unsupported(self._name, reason)

    def _refusal(
        self,
        module: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> str | None:
        layer = self._num_calls
        if layer not in self._groups or getattr(module, "layer_idx", None) not in (layer, None):
            return "its layers do not attend once each, in order"
        if not options.pop("is_causal", getattr(module, "is_causal", True)):
            return "its attention is not causal"
        given = {name for name, option in options.items() if _is_set(option)}
        if unknown := given - _IMPLEMENTED_OPTIONS - _IRRELEVANT_OPTIONS:
            return f"its attention takes {', '.join(sorted(unknown))}"
        group = self._groups[layer]
        expected = (group.num_heads, group.head_dim, f"torch.{group.dtype}")
        for x in (key, value):
            if (found := (x.shape[1], x.shape[3], str(x.dtype))) != expected:
                return f"layer {layer}'s KV has heads, size and dtype {found}, not {expected}"
        if (window := options.get("sliding_window") or None) != group.window:
            return f"layer {layer} asks for sliding_window={window}, its config for {group.window}"
        return None


def _is_set(option: object) -> bool:
    return isinstance(option, torch.Tensor) or bool(option)


def _registered_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    kvferry_attention: Attention,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    options["attention_mask"] = attention_mask
    return kvferry_attention(module, query, key, value, options), None


AttentionInterface.register(ATTENTION_NAME, _registered_attention)

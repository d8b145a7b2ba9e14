"""Makes multi-head latent attention (MLA) attend over the latent itself.

transformers expands the latent into a key and a value for each head. Both expansions are linear, so
the key's can be applied to the query instead, and the value's to the output. This is known as
absorbing them. Attention then has one KV head, whose key is the latent with its positional part,
and whose value is the latent.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvferry.engine.model.discovery import Refusal
from kvferry.engine.model.structure import AttentionCall


class Absorbed(NamedTuple):
    to_latent: Tensor  # [num_query_heads, key_dim without its positional part, rank]
    to_value: Tensor  # [num_query_heads, rank, value_dim]

    def query(self, query: Tensor) -> Tensor:
        width = self.to_latent.shape[1]
        return torch.cat([query[..., :width] @ self.to_latent, query[..., width:]], -1)

    def output(self, attended: Tensor) -> Tensor:
        return (attended.transpose(1, 2) @ self.to_value).transpose(1, 2)


def absorb(module: Any, call: AttentionCall) -> None:
    """Stop a module from expanding its latent, and set `module.absorbed` for the attention hook."""
    weight, rank = module.kv_b_proj.weight, call.value_dim
    probe = torch.randn(1, 1, 3, call.key_dim, generator=torch.Generator().manual_seed(0))
    latent, rope = probe.to(weight).split([rank, call.key_dim - rank], -1)
    key, value = module.expand_kv(latent, rope)
    num_heads, value_dim = value.shape[1], value.shape[3]
    heads = weight.view(num_heads, -1, rank)
    # These are views, because workers may share the weight.
    absorbed = Absorbed(heads[:, :-value_dim], heads[:, -value_dim:].mT)
    if weight.is_cpu and weight.dtype == torch.bfloat16:  # oneDNN would copy a view at every call
        absorbed = Absorbed(*(each.contiguous() for each in absorbed))
    found = [latent @ absorbed.to_latent.mT, rope.expand(-1, num_heads, -1, -1)]
    errors = torch.cat([*found, latent @ absorbed.to_value], -1) - torch.cat([key, value], -1)
    tolerance = max(4 * torch.finfo(weight.dtype).eps, 1e-5)
    if errors.float().norm() > tolerance * torch.cat([key, value], -1).float().norm():
        raise Refusal("its latent attention does not expand the latent by one linear map")
    module.absorbed, module.kv_b_proj = absorbed, None
    module.expand_kv = lambda latent, rope: (torch.cat([latent, rope], -1), latent)

"""The two hooks through which an unmodified model calls kvferry: attention and recurrent mixers."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from kvferry.engine.model.recurrent import MixerCall
from kvferry.engine.model.structure import Mixer

ATTENTION_NAME = "kvferry"


class ScoreParams(NamedTuple):
    """How the products of queries and keys become attention's scores."""

    scale: float
    softcap: float = 0.0
    """Scores are capped smoothly at plus or minus this value. 0 means no cap."""
    sink_logits: Tensor | None = None
    """[num_query_heads]: an extra score that takes part in the softmax but has no value vector."""


class Context(Protocol):
    """Gives one forward pass its sequences' earlier KV and state. Layers call it in order."""

    def attend(
        self,
        query: Tensor,  # [1, num_query_heads, num_tokens, key_dim]
        key: Tensor,  # [1, num_heads, num_tokens, key_dim]
        value: Tensor,  # [1, num_heads, num_tokens, value_dim]
        scores: ScoreParams,
    ) -> Tensor:
        """Returns [1, num_tokens, num_query_heads, value_dim]."""

    def mix(self, call: MixerCall) -> Tensor:
        """Returns [1, num_tokens, width]."""

    def tokens_still_needed(self) -> Tensor | None:
        """The indices of the tokens whose features are wanted. None while layers need them all."""


# The context cannot be a keyword argument, because some models pass none down to their layers.
_context: ContextVar[Context] = ContextVar("context")


@contextlib.contextmanager
def using(context: Context) -> Iterator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


def current_context() -> Context:
    return _context.get()


def hook_mixer(module: nn.Module, mixer: Mixer, takes_pages: bool) -> None:
    original: Callable[..., Any] = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        call = MixerCall(mixer, original, args, kwargs, takes_pages)
        return call.like_original(_context.get().mix(call))

    module.forward = forward


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scores = ScoreParams(scaling or query.shape[3] ** -0.5, float(softcap or 0), s_aux)
    if absorbed := vars(module).get("absorbed"):
        output = _context.get().attend(absorbed.query(query), key, value, scores)
        return absorbed.output(output), None
    return _context.get().attend(query, key, value, scores), None


AttentionInterface.register(ATTENTION_NAME, _attention)

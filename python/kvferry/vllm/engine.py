"""What the scheduler's half of the connector must know of its server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .layout import Table


@dataclass(frozen=True)
class Engine:
    model: Mapping[str, Any]
    """All that decides the KV cache, other than the request, the scales and a draft model."""
    tables: Sequence[Table] = ()
    """The cache groups that move."""
    workers: int = 1
    draft: object = None
    """Names the way in which it decodes speculatively, if it does."""
    pipelined: bool = False
    lockstep: bool = False
    """Whether other data-parallel engines may wait for its steps."""
    offers: bool = True
    loads: bool = True
    last_tokens: int = 1
    """Decode computes this many of a prompt's last tokens itself, to have logits to sample."""
    align: int = 1
    """A transfer ends at a multiple of this many tokens."""
    hashes_media: bool = True
    """Whether vLLM names an image by its content."""
    shorten: Callable[[Any, int], None] | None = None
    """Cuts a request to a length. For caches that forget as they go on, such as sliding windows
    and recurrent states, prefill must stop just where decode starts."""

    def prompt_tokens(self, request: Any, last_tokens: int = 0) -> int:
        """How many move, to or from a server that leaves `last_tokens` to decode."""
        tokens: int = request.num_prompt_tokens - max(self.last_tokens, last_tokens)
        return max(tokens, 0) // self.align * self.align


def needs_every_logit(request: Any) -> bool:
    """Whether the request scores its prompt, which each server must then compute in full."""
    options = request.sampling_params
    names = "prompt_logprobs", "prompt_logprob_token_ids"
    return any(getattr(options, name, None) is not None for name in names)


def can_shorten(request: Any, tokens: int) -> bool:
    media = (item.mm_position for item in request.mm_features)
    return not request.resumable and all(it.offset + it.length <= tokens for it in media)

"""Hashes all that decides a prompt's KV cache, and nothing that only decides where it lies."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from .._serving import hashing
from .messages import Rank

CHECKPOINT_TOKENS = 16
"""The smallest usual block. A history that differs at its end is loaded up to such a boundary."""
# Routers may pass numbers on as doubles, which hold 53 bits.
_CHECKPOINT_BITS = 52


class Model(NamedTuple):
    """A server's model. It is the same for any parallel layout."""

    target: bytes
    draft: str = ""
    """Empty unless a draft model has layers in the cache."""
    layers: int = 0
    draft_layers: int = 0

    def offered_by(self, draft: str) -> bytes:
        """The digest that this server accepts from one that has this `draft`.

        Either server may lack a draft model, but two different ones never agree.
        """
        if not draft:
            return self.target
        return hashing.digest([self.target.hex(), self.draft or draft])

    def unshared_layers(self, draft: str, layers: int) -> range:
        """Those that only one of the two servers has."""
        if bool(draft) == bool(self.draft):
            return range(0)
        return range(self.layers - self.draft_layers, max(self.layers, layers))


def of_model(
    facts: Mapping[str, Any], ranks: Mapping[tuple[int, int], Rank], draft: object = None
) -> Model:
    """`ranks` go by pipeline and tensor rank."""
    layers: dict[str, list[list[float]]] = {}
    forms: dict[str, str] = {}
    for _, rank in sorted(ranks.items()):
        forms |= rank.forms
        for name, scales in rank.scales.items():
            so_far = layers.setdefault(name, [[] for _ in scales])
            for whole, part in zip(so_far, scales, strict=True):
                # Ranks repeat a scale that is for a whole tensor, or for a replicated head.
                whole[:] = [scale for scale, _ in groupby(whole + part)]
    last = ranks[max(ranks)]
    drafts = [(name, layers.pop(name), forms.pop(name, None)) for name in last.drafts]
    # With no forms this is the first release's digest.
    target = hashing.digest([facts, layers, forms] if forms else [facts, layers])
    named = hashing.digest([draft, drafts]).hex()[:32] if drafts else ""
    return Model(target, named, last.total_layers, last.draft_layers)


def of_request(model: bytes, request: Any, hashes_media: bool = True) -> bytes:
    """`request` is vLLM's, with its whole prompt."""
    embeddings = request.prompt_embeds
    facts = {
        "tokens": hashing.of_tokens(request.prompt_token_ids or ()),
        "embeddings": None if embeddings is None else hashing.of_tensor(embeddings),
        "embedded": request.prompt_is_token_ids,
        "adapter": _adapter(request),
        "media": [_media(item, hashes_media) for item in request.mm_features],
        "salt": request.cache_salt or None,
    }
    return hashing.of_prompt(model, facts)


def checkpoints(request: Any, tokens: int, nonce: str, hashes_media: bool) -> Iterator[int]:
    """A short hash of each prefix of the request's first `tokens`, in steps of a checkpoint.

    The `nonce` is new for each offer, so that nobody can search for a collision beforehand.
    """
    state = hashlib.sha256(hashing.digest([nonce, _adapter(request), request.cache_salt or None]))
    media = sorted(request.mm_features, key=lambda item: -item.mm_position.offset)
    data = array("q", request.all_token_ids[:tokens])
    for start in range(0, tokens, CHECKPOINT_TOKENS):
        end = start + CHECKPOINT_TOKENS
        state.update(data[start:end])
        while media and media[-1].mm_position.offset < min(end, tokens):
            state.update(hashing.digest(_media(media.pop(), hashes_media)))
        yield int.from_bytes(state.digest()[:8], "little") >> (64 - _CHECKPOINT_BITS)


def _adapter(request: Any) -> object:
    adapter = request.lora_request
    return adapter and (adapter.lora_name, adapter.lora_path)


def _media(item: Any, hashed: bool) -> object:
    name = item.identifier
    if not hashed:
        # The identifier is then a counter, which another image has on another server.
        data = {key: _content(field.data) for key, field in sorted((item.data or {}).items())}
        name = data or secrets.token_hex()
    return item.modality, name, item.mm_position.offset, item.mm_position.length


def _content(data: Any) -> object:
    if isinstance(data, list | tuple):
        return [_content(part) for part in data]
    if hasattr(data, "detach"):
        return list(data.shape), hashing.of_tensor(data.reshape(-1))
    return data.tolist() if hasattr(data, "tolist") else data

"""Hashes all that decides a prompt's KV cache, and nothing that only decides where it lies."""

import hashlib
import json
from array import array
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from .messages import Rank


def digest(facts: object) -> bytes:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).digest()


def of_model(facts: Mapping[str, Any], ranks: Mapping[tuple[int, int], Rank]) -> bytes:
    """`ranks` go by pipeline and tensor rank. The result is the same for any parallel layout."""
    layers: dict[str, list[list[float]]] = {}
    for _, rank in sorted(ranks.items()):
        for name, scales in rank.scales.items():
            so_far = layers.setdefault(name, [[] for _ in scales])
            for whole, part in zip(so_far, scales, strict=True):
                # Ranks repeat a scale that is for a whole tensor, or for a replicated head.
                whole[:] = [scale for scale, _ in groupby(whole + part)]
    return digest([facts, layers])


def of_request(model: bytes, request: Any) -> bytes:
    """`request` is vLLM's, with its whole prompt."""
    adapter, embeddings = request.lora_request, request.prompt_embeds
    facts = {
        "tokens": hashlib.sha256(array("q", request.prompt_token_ids or ())).hexdigest(),
        "embeddings": None if embeddings is None else _of_tensor(embeddings),
        "embedded": request.prompt_is_token_ids,
        "adapter": adapter and (adapter.lora_name, adapter.lora_path),
        "media": [
            (item.modality, item.identifier, item.mm_position.offset, item.mm_position.length)
            for item in request.mm_features
        ],
        "salt": request.cache_salt or None,
    }
    return digest([model.hex(), facts])


def _of_tensor(tensor: Any) -> object:
    import torch

    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()

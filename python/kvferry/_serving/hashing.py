"""The hashes that fingerprints are made of. Servers of different releases must agree on them."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from typing import Any


def digest(facts: object) -> bytes:
    """Hashes anything that JSON can hold. Other values count as their `str`."""
    return hashlib.sha256(json.dumps(facts, default=str).encode()).digest()


def of_tokens(tokens: Iterable[int]) -> str:
    return hashlib.sha256(array("q", tokens)).hexdigest()


def of_tensor(tensor: Any) -> object:
    import torch

    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()


def of_prompt(model: bytes, facts: object) -> bytes:
    """The fingerprint of a prompt with these `facts`, on the model whose digest is `model`."""
    return digest([model.hex(), facts])


def portable_config(hf_config: Any) -> Any:
    """A Hugging Face model's configuration, without what differs from one machine to the next."""
    return json.loads(hf_config.to_json_string(use_diff=False), object_hook=_portable)


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    local = ("_name_or_path", "transformers_version")
    return {name: value for name, value in config.items() if name not in local}

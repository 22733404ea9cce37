"""kvferry's connector for vLLM. Give both servers this `--kv-transfer-config`::

    {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm",
     "kv_role": "kv_both"}

It also answers to the name `NixlConnector`, for Dynamo and for the models that accept only
connectors that they know.

Only `connector`, `introspect`, `forms`, `metrics` and `versions` import vLLM, so that the rest can
be tested without it.
"""

from typing import Any

__all__ = ["KvferryConnector", "NixlConnector"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .connector import KvferryConnector

    return KvferryConnector

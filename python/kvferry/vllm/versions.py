"""Which releases of vLLM the connector knows, and what it needs of a later one."""

import pkgutil

import vllm

from ..errors import IncompatibleError
from .tally import logger

_OLDEST, _NEWEST = (0, 31), (0, 36)

# Without any of these a transfer could go wrong unnoticed, or the first request end the engine.
_NEEDED = {
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": (
        "bind_connector_metadata bind_kv_cache_manager build_connector_worker_meta "
        "get_handshake_metadata get_transfer_results has_pending_push_work "
        "on_new_request register_kv_caches set_xfer_handshake_metadata_pp_aware "
        "update_connector_output"
    ),
    "vllm.v1.core.block_pool:BlockPool": "free_blocks touch unpin_blocks",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "free get_block_ids",
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "kv_cache_block_copies kv_connector_metadata new_block_ids_to_zero num_scheduled_tokens "
        "preempted_req_ids"
    ),
    "vllm.v1.engine:EngineCoreRequestType": "WAKEUP",
    "vllm.v1.outputs:KVConnectorOutput": "failed_recving kv_connector_worker_meta",
}


def is_known() -> bool:
    return bool(vllm.__version_tuple__[:2] <= _NEWEST)


def check() -> None:
    known = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    refusal = f"KvferryConnector does not support vLLM {vllm.__version__}"
    if vllm.__version_tuple__[:2] < _OLDEST:
        raise IncompatibleError(f"{refusal}; use {known}")
    if lacking := missing():
        raise IncompatibleError(f"{refusal}, which lacks {', '.join(lacking)}; use {known}")
    if not is_known():
        logger.warning(
            "kvferry: vLLM %s is newer than those that this release knows (%s). Its interface has "
            "what the connector needs. Caches move as whole pages, between equal layouts only",
            *(vllm.__version__, known),
        )


def missing() -> list[str]:
    lacking = []
    for path, names in _NEEDED.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (AttributeError, ImportError):
            lacking.append(path)
            continue
        has = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
        lacking += [f"{owner.__name__}.{name}" for name in names.split() if name not in has]
    return lacking

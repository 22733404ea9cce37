"""Maps vLLM's connector interface onto `Scheduler` and `Worker`."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from .._client import Client
from . import introspect
from .layout import Layout
from .marks import Marks
from .messages import BlockIds, Rank, Step
from .scheduler import Scheduler
from .settings import Settings
from .worker import Worker, logger

_COMPLETE = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    rank: Rank


@dataclass
class _Metadata(KVConnectorMetadata):
    step: Step


class KvferryConnector(KVConnectorBase_V1, SupportsHMA):
    """Moves prompts' KV caches from a prefill server to a decode server through kvferry agents."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        introspect.check(vllm_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._tables = [table for table, _ in introspect.tables(kv_cache_config)]
        self._client = Client(self._settings.socket)

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.close()
        self._client.close()

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], _Handshake]
    ) -> None:
        engine = introspect.engine(self._vllm_config, self._kv_cache_config, self._settings)
        ranks = {place: handshake.rank for place, handshake in metadata.items()}
        self._scheduler = Scheduler(self._client, self._settings, engine, ranks)
        logger.info(
            "kvferry: the model's fingerprint, which both servers must share, is %s (weights %s)",
            self._scheduler.model.hex()[:16],
            engine.model["weights"],
        )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM does not zero these groups' blocks. A pull leaves the tail of the last one as it
        was, and in a hybrid model another group's stale bytes there can read as NaN."""
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        request_id = request.request_id
        if not num_external_tokens:
            self._scheduler.running(request_id)
            return
        load = self._scheduler.load(request_id, blocks.get_block_ids(), num_external_tokens)
        # vLLM would put a half-filled block in its prefix cache, for a later request to read whole.
        # It passes over the entries that it counts as cached already.
        for table in self._tables:
            if unfilled := table.unfilled(load.tokens, load.skip_tokens):
                manager = self._kv_cache_manager.coordinator.single_type_managers[table.index]
                manager.num_cached_block[request_id] = unfilled

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        return _Metadata(self._scheduler.take_step(introspect.batch(scheduler_output)))

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.sent(connector_output.finished_sending or ())

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: BlockIds) -> tuple[bool, Any]:
        owned = self._kv_cache_manager.get_block_ids(request.request_id)
        return self._scheduler.finished(request, block_ids, owned, request.status in _COMPLETE)

    # A worker's side.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache_config = self._vllm_config, self._kv_cache_config
        layout = Layout(introspect.caches(config, cache_config, kv_caches), cache_config.num_blocks)
        # A model's layer may have no cache or several, so only the stages know their counts.
        stages, counts = get_pp_group(), [len(layout.caches)] * get_pp_group().world_size
        if stages.world_size > 1:
            torch.distributed.all_gather_object(counts, len(layout.caches), stages.cpu_group)
        pool = self._client.register(
            [cache.planes for cache in layout.caches],
            tp_rank=get_tp_group().rank_in_group,
            tp_size=get_tp_group().world_size,
            first_layer=sum(counts[: stages.rank_in_group]),
            total_layers=sum(counts),
            groups=layout.groups(),
        )
        for tag in {cache.opaque for cache in layout.caches if cache.opaque}:
            logger.info("kvferry: %s moves as whole pages, to an equal layout only", tag)

        scales = {cache.name: introspect.scales(config, cache.name) for cache in layout.caches}
        self._rank = Rank(pool.address, scales)
        device, marks = layout.caches[0].planes[0].device, Marks()
        if device.type == "cuda":
            marks = Marks(lambda: torch.cuda.current_stream(device).record_event())
        alone = get_kv_transfer_group() is self
        self._worker = Worker(self._client, pool, layout, self._settings, marks, alone)

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(self._rank)

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        """Every model runner calls this once a step, idle or not, and never in a graph capture:
        after it has queued the zeroing and copying of new blocks, and before the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.start(connector_metadata.step)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self._worker.results()
        return KVConnectorTransferResults(results.sent, results.loaded, results.failed)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

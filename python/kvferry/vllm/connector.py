"""Maps vLLM's connector interface onto `Scheduler` and `Worker`."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.request import RequestStatus

from .._client import Client
from ..errors import AgentUnavailableError
from . import host, introspect, metrics, versions
from .layout import BlockIds, Layout
from .marks import Marks
from .messages import Rank, Report, Step
from .scheduler import Scheduler
from .settings import Settings
from .tally import logger
from .worker import Worker

_COMPLETE = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):
    rank: Rank


@dataclass
class _Metadata(base.KVConnectorMetadata):
    step: Step


@dataclass
class _WorkerMetadata(base.KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "_WorkerMetadata") -> "_WorkerMetadata":
        return _WorkerMetadata(self.report + other.report)


class KvferryConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Moves prompts' KV caches from a prefill server to a decode server through kvferry agents."""

    if hasattr(base, "CacheHitSource"):
        _cache_hit_source = base.CacheHitSource.P2P
    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        versions.check()
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        introspect.check(vllm_config, self._settings)
        self._tables = [table for table, _ in introspect.tables(vllm_config, kv_cache_config)]
        self._client = _connect(self._settings)
        self._report = Report()
        self._to_zero: list[int] = []

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.close()
        self._client.close()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> metrics.Stats:
        return metrics.Stats.of(data)

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> metrics.Metrics:
        return metrics.Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], _Handshake]
    ) -> None:
        engine = introspect.engine(self._vllm_config, self._kv_cache_config, self._settings)
        ranks = {place: handshake.rank for place, handshake in metadata.items()}
        self._cache = host.Cache(self._kv_cache_manager)
        self._loop = host.Loop(EngineCoreRequestType.WAKEUP)
        self._scheduler = Scheduler(
            self._client, self._settings, engine, ranks, self._cache, self._loop.wake
        )
        logger.info(
            "kvferry: the model's fingerprint, which both servers must share, is %s (weights %s)",
            self._scheduler.model.target.hex()[:16],
            engine.model["weights"],
        )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request.request_id)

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
        for table in self._tables:
            if unfilled := table.unfilled(load.tokens, load.skip_tokens):
                self._cache.keep_out_of_prefix_cache(request_id, table.index, unfilled)
        # vLLM 0.31 does not ask, and zeroes no block that is loaded.
        asks = hasattr(base.KVConnectorBase_V1, "get_loaded_kv_cache_group_ids")
        if not asks and self._kv_cache_config.needs_kv_cache_zeroing:
            unzeroed = self._kv_cache_manager.get_zeroing_block_ids_in_range
            self._to_zero += unzeroed(request_id, load.skip_tokens, load.tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        if self._to_zero:
            self._to_zero += scheduler_output.new_block_ids_to_zero or ()
            scheduler_output.new_block_ids_to_zero, self._to_zero = self._to_zero, []
        return _Metadata(self._scheduler.take_step(introspect.batch(scheduler_output)))

    def update_connector_output(self, connector_output: Any) -> None:
        if metadata := connector_output.kv_connector_worker_meta:
            self._scheduler.hear(metadata.report)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: BlockIds) -> tuple[bool, Any]:
        owned = self._cache.blocks_of(request.request_id)
        complete = request.status in _COMPLETE
        return False, self._scheduler.finished(request, block_ids, owned, complete)

    def has_pending_push_work(self) -> bool:
        if not hasattr(self, "_scheduler"):
            return False
        stays_up = self._scheduler.holds_blocks and not self._loop.may_sleep
        return stays_up or self._scheduler.wants_step()

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        """Workers report to the scheduler, so that a request counts once and not for each rank."""
        data = self._scheduler.take_stats() if hasattr(self, "_scheduler") else None
        return metrics.Stats.of(data) if data else None

    # A worker's side.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache_config, settings = self._vllm_config, self._kv_cache_config, self._settings
        caches = introspect.caches(config, cache_config, kv_caches, settings.legacy_layout)
        layout = Layout(caches, cache_config.num_blocks)
        # A model's layer may have no cache or several, so only the stages know their counts.
        stages, counts = get_pp_group(), [len(layout.caches)] * get_pp_group().world_size
        if stages.world_size > 1:
            torch.distributed.all_gather_object(counts, len(layout.caches), stages.cpu_group)
        pcp_rank = get_pcp_group().rank_in_group
        place = introspect.place(config, get_tp_group().rank_in_group, pcp_rank)
        pool = self._client.register(
            [cache.planes for cache in layout.caches],
            first_layer=sum(counts[: stages.rank_in_group]),
            total_layers=sum(counts),
            groups=layout.groups(),
            **place,
        )
        for tag in {cache.opaque for cache in layout.caches if cache.opaque}:
            logger.info("kvferry: %s moves as whole pages, to an equal layout only", tag)

        # Prefill-context-parallel ranks that divide no tokens each end up with the same cache.
        offers = pcp_rank == 0 or "cp_rank" in place
        scales = {cache.name: introspect.scales(config, cache.name) for cache in layout.caches}
        self._rank = Rank.of(layout, pool.address, sum(counts), scales) if offers else None
        device, marks = layout.caches[0].planes[0].device, Marks()
        if device.type == "cuda":
            marks = Marks(lambda: torch.cuda.current_stream(device).record_event())
        alone = get_kv_transfer_group() is self
        self._worker = Worker(self._client, pool, layout, settings, marks, alone, offers)
        host.before_each_step(self._revoke)
        # With either of these, a layer's hook does not mean that all the step's tokens are in it.
        parallel = config.parallel_config
        self._by_layer = not parallel.use_ubatching and get_pcp_group().world_size == 1

    def unregister_kv_caches(self) -> None:
        """vLLM will unmap the cache, as for a weight update, but keeps its addresses."""
        self._worker.sender.revoke_all()

    def get_handshake_metadata(self) -> _Handshake | None:
        return _Handshake(self._rank) if self._rank else None

    def _revoke(self, metadata: object) -> None:
        """A warm-up step has no metadata, and MultiConnector's has ours among others."""
        if isinstance(metadata, _Metadata):
            self._worker.sender.revoke(metadata.step.revokes)
        for part in getattr(metadata, "metadata", ()):
            self._revoke(part)

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        """Every model runner calls this once a step, idle or not, and never in a graph capture:
        after it has queued the zeroing and copying of new blocks, and before the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.start(connector_metadata.step)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """A full CUDA graph skips this hook, and the step's chunk then moves when it is whole."""
        if self._by_layer:
            self._worker.sender.layer_written(layer_name)

    def wait_for_save(self) -> None:
        self._worker.sender.forward_done()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        report = self._worker.report()
        self._report += report
        ended = {load.request_id for load in report.loads}
        failed = {load.request_id for load in report.loads if load.failure and not load.excused}
        return base.KVConnectorTransferResults(set(), ended, failed)

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        report, self._report = self._report, Report()
        return _WorkerMetadata(report) if report else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass


def _connect(settings: Settings) -> Client:
    try:
        return Client(settings.socket)
    except AgentUnavailableError as error:
        logger.warning("kvferry: waiting up to %g s for the agent: %s", settings.agent_wait, error)
    return Client(settings.socket, wait=settings.agent_wait)


# MultiConnector finds the owner of a set of statistics by name, in vLLM's registry.
with contextlib.suppress(ValueError):
    KVConnectorFactory.register_connector("KvferryConnector", __name__, "KvferryConnector")

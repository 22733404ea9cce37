"""A server of vLLM's own scheduler, cache planning and allocation, but with no model.

In place of a forward pass, it writes reference bytes to where the model would write its cache.
"""

import dataclasses
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from harness import eventually
from kvferry.vllm import connector


def reference(name, *shape):
    """The same bytes for a name on every rank of every server."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def own_heads(total, rank, size):
    first = rank * total // size
    return slice(first, max(first + 1, (rank + 1) * total // size))


@dataclasses.dataclass
class Layer:
    config: object
    """vLLM's `KVCacheLayerConfig`."""
    backend: str
    contents: object
    """Gives each piece of a rank's cache that some tokens need, and the bytes that belong there."""

    def get_attn_backend(self):
        return SimpleNamespace(get_name=lambda: self.backend)


@dataclasses.dataclass
class Place:
    """What `Layer.contents` is asked about."""

    name: str
    spec: object
    cache: torch.Tensor
    table: list
    tokens: range
    rank: int
    parallel: object


class Runner:
    """Begins a step in the order of vLLM's V2 model runner."""

    def __init__(self, worker, caches):
        self.worker, self.prepare_blocks = worker, lambda: None
        worker.register_kv_caches(caches)

    def execute_model(self, scheduled):
        self.prepare_blocks()
        self.worker.handle_preemptions(scheduled.kv_connector_metadata)
        self.worker.bind_connector_metadata(scheduled.kv_connector_metadata)


class Stage:
    """`model` is called with vLLM's configuration, and returns a `Layer` for each name."""

    def __init__(self, agent, folder, model, tp=1, dcp=1, interleave=1, **options):
        extra = {"socket": agent.socket, "stream": options.get("stream", False)}
        self.config = config = VllmConfig(
            model_config=ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16"),
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=options.get("block_size", 64)),
            scheduler_config=SchedulerConfig(
                max_model_len=2048,
                is_encoder_decoder=False,
                max_num_batched_tokens=512,
                max_num_seqs=4,
                async_scheduling=False,
            ),
            kv_transfer_config=KVTransferConfig(
                kv_connector="KvferryConnector",
                kv_connector_module_path="kvferry.vllm",
                kv_role="kv_both",
                kv_connector_extra_config=extra,
            ),
        )
        # These are set late, since vLLM would look for as many GPUs.
        parallel, cache = config.parallel_config, config.cache_config
        parallel.tensor_parallel_size = parallel.world_size = tp
        parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size = (
            dcp,
            interleave,
        )
        cache.cache_dtype, cache.kv_cache_layout = (
            options.get("kv", "auto"),
            options.get("layout", "BLHNC"),
        )
        cache.enable_extensible_kv_cache = False
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        with set_current_vllm_config(config):
            self.layers = model(config)
        config.compilation_config.static_forward_context = self.layers

        configs = [{name: layer.config for name, layer in self.layers.items()}] * tp
        groups = planning.get_global_kv_cache_groups(config, configs)
        self.plan, plans = planning.plan_kv_cache(config, configs, [96 << 20] * tp, groups)
        cache.num_gpu_blocks = self.plan.num_blocks
        block_size, self.hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(self.plan, config)
        self.plan.hash_block_size = self.hash_size
        self.plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            self.plan, config, block_size, self.hash_size
        )
        layout = cache.get_resolved_kv_cache_layout()
        self.caches = [allocate_kv_cache(plan, torch.device("cpu"), layout) for plan in plans]
        self.runners = [self._runner(rank, plan) for rank, plan in enumerate(plans)]
        self.workers = [runner.worker for runner in self.runners]
        grammars = StructuredOutputManager(config)
        self.scheduler = Scheduler(
            config, self.plan, grammars, block_size=block_size, hash_block_size=self.hash_size
        )
        handshakes = {
            (0, n): worker.get_handshake_metadata() for n, worker in enumerate(self.workers)
        }
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        self._aggregator = KVOutputAggregator(tp)

    def _runner(self, rank, plan):
        worker = connector.KvferryConnector(self.config, KVConnectorRole.WORKER, plan)
        alone = SimpleNamespace(rank_in_group=0, world_size=1)
        with mock.patch.multiple(
            connector,
            get_tp_group=lambda: SimpleNamespace(rank_in_group=rank),
            get_pp_group=lambda: alone,
            get_pcp_group=lambda: alone,
            get_kv_transfer_group=lambda: worker,
        ):
            return Runner(worker, self.caches[rank])

    def close(self):
        for each in (self.scheduler.connector, *self.workers):
            each.shutdown()

    def add(self, name, tokens, params):
        kv_cache_utils.init_none_hash(sha256)
        options = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        hasher = kv_cache_utils.get_request_block_hasher(self.hash_size, sha256)
        self.request = Request(name, list(range(tokens)), options, None, block_hasher=hasher)
        self.scheduler.add_request(self.request)

    def pieces(self, tokens):
        """Of the request's first `tokens`, as far as its tables hold them."""
        tables = self.scheduler.kv_cache_manager.get_block_ids(self.request.request_id)
        for group, table in zip(self.plan.kv_cache_groups, tables, strict=True):
            window = getattr(group.manager_config.params, "sliding_window", tokens + 1) - 1
            needed = range(max(tokens - window, 0), tokens)
            for name, spec in group.kv_cache_specs.items():
                for rank, caches in enumerate(self.caches):
                    where = caches[name], table, needed, rank, self.config.parallel_config
                    for view, expected in self.layers[name].contents(Place(name, spec, *where)):
                        yield name, view, expected

    def compute(self):
        for _, view, expected in self.pieces(self.request.num_computed_tokens):
            view.copy_(expected)

    def step(self, forward=lambda: None):
        """The request's output, if this step has finished it."""
        scheduled = self.scheduler.schedule()
        names = list(scheduled.num_scheduled_tokens)
        for runner in self.runners:
            runner.execute_model(scheduled)
        if names:
            forward()
        outputs = []
        for worker in self.workers:
            worker.wait_for_save()
            results = worker.get_transfer_results(set())
            transfers = KVConnectorOutput(
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            sampled = [[] if self.request.is_prefill_chunk else [7] for _ in names]
            outputs.append(ModelRunnerOutput(names, sampled, kv_connector_output=transfers))
        answers = self.scheduler.update_from_output(scheduled, self._aggregator.aggregate(outputs))
        return next((output for each in answers.values() for output in each.outputs), None)

    def prefill(self, tokens):
        self.add("p", tokens, {"do_remote_decode": True})
        params = eventually(lambda: self.step(self.compute)).kv_transfer_params
        self.step()
        return params

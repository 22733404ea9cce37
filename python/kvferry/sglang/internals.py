"""The one module that imports SGLang, and that uses its private names.

SGLang has plugins but no registry of transfer backends, and its backends' interface shows neither
the prompt nor the pools. So this adds a member to a closed enum, and hooks six functions.
"""

import importlib.metadata
import inspect
import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .._serving import hashing
from ..errors import CancelledError, Error, IncompatibleError, InvalidArgumentError
from . import directory, pools
from .manager import DecodeManager, Manager, PrefillManager
from .metadata import Column, Metadata
from .receiver import Receiver
from .rest import Rest
from .sender import Sender
from .worker import Prompt, Worker

NAME = "kvferry"
TESTED_VERSION = "1.0.1"

log = logging.getLogger("kvferry.sglang")

_ROOT = "sglang.srt."
_BASE = "disaggregation.base.conn:"
_PREFILL = "disaggregation.prefill:PrefillBootstrapQueue."
_DECODE = "disaggregation.decode:DecodePreallocQueue."
_CLASSES = "disaggregation.utils:get_kv_class"
_FAILURE = "disaggregation.common.conn:KVTransferError"
_IDLE = "managers.scheduler:Scheduler.on_idle"

# The parameters of what is hooked or called, and of what SGLang calls in a backend.
_SIGNATURES = {
    _CLASSES: "transfer_backend class_type",
    _FAILURE: "bootstrap_room failure_reason is_from_another_rank",
    _IDLE: "self",
    _PREFILL + "_init_kv_manager": "self",
    _PREFILL + "create_sender": "self req num_kv_heads",
    _DECODE + "_init_kv_manager": "self",
    _DECODE + "_create_receiver_and_enqueue": "self req is_rebootstrap",
    _BASE + "BaseKVManager.__init__": "self args disaggregation_mode server_args is_mla_backend",
    _BASE + "BaseKVBootstrapServer.__init__": "self host port",
    "speculative.base_spec_worker:BaseSpecWorker._draft_model_runners": "self",
}
_IMPLEMENTED = {"BaseKVSender": Sender, "BaseKVReceiver": Receiver}
# Only features that SGLang refuses under this backend's name call these.
_NOT_IMPLEMENTED = {"mark_prefill_complete", "is_abort_release_safe"}
# Names that no signature shows, each with a function that must still mention it.
_MENTIONS = {
    "disaggregation.prefill:SchedulerDisaggregationPrefillMixin.maybe_send_cached_prefix": (
        "_next_send_wait_event"
    ),
    _DECODE + "_resolve_prefill_dp_rank": "prefill_info_table dp_size disagg_prefill_dp_rank",
    _DECODE + "_submit_prefill_recompute": "submit_prefill_recompute",
    "managers.scheduler:Scheduler.init_idle_sleeper": "idle_sleeper",
    "managers.req:Req.__init__": (
        "origin_input_ids input_embeds positional_embed_overrides token_type_ids lora_id "
        "bidir_prefix_len multimodal_inputs _user_cache_salt"
    ),
}
_POLLS = {"Failed": 0, "Bootstrapping": 1, "WaitingForInput": 2, "Transferring": 3, "Success": 4}
_ZMQ_POLLIN = 1

# SGLang's timeouts are cut to this many seconds, since kvferry's leases have a limit.
_LONGEST_TIMEOUT = 24 * 3600.0

# The queue that is making its manager.
_starting: Any = None
_rests: Rest | None = None
_problem: IncompatibleError | None = None


def install() -> None:
    """SGLang only logs a plugin's exceptions, so a server that names the backend is exited."""
    global _problem
    directory.token()
    try:
        _add_backend()
        check()
        _add_hooks()
    except Exception as error:
        _problem = _changed(error)
        if any(argument.rpartition("=")[2] == NAME for argument in sys.argv[1:]):
            raise SystemExit(str(_problem)) from error
        raise _problem from error


def check() -> None:
    """Raises unless SGLang's interface is the one that this backend was written for."""
    for name, expected in _SIGNATURES.items():
        if (found := _parameters(_find(name))) != expected:
            raise TypeError(f"{name} takes ({found}), not ({expected})")
    for base, ours in _IMPLEMENTED.items():
        for name, theirs in inspect.getmembers(_find(_BASE + base), inspect.isfunction):
            if name not in _NOT_IMPLEMENTED and (
                not hasattr(ours, name) or _parameters(theirs) != _parameters(getattr(ours, name))
            ):
                raise TypeError(f"{base}.{name}({_parameters(theirs)}) is new or has changed")
    for name, expected in _MENTIONS.items():
        if missing := set(expected.split()) - set(inspect.unwrap(_find(name)).__code__.co_names):
            raise TypeError(f"{name} no longer uses {', '.join(sorted(missing))}")
    polls = vars(_find(_BASE + "KVPoll"))
    if {name: value for name, value in polls.items() if name[0] != "_"} != _POLLS:
        raise TypeError("KVPoll has other states")


def _find(name: str) -> Any:
    return pkgutil.resolve_name(_ROOT + name)


def _parameters(function: Callable[..., Any]) -> str:
    return " ".join(inspect.signature(function).parameters)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _changed(error: Exception) -> IncompatibleError:
    return IncompatibleError(
        f"kvferry {_version(NAME)} was written for SGLang {TESTED_VERSION}, and cannot work with "
        f"this SGLang {_version('sglang')}: {error}. Install sglang=={TESTED_VERSION}, or a "
        "newer kvferry"
    )


# Plugging in.


def _add_backend() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    _find("arg_groups.choices:add_disagg_transfer_backend_choices")([NAME])
    backends = _find("disaggregation.utils:TransferBackend")
    member = object.__new__(backends)
    member._name_, member._value_ = NAME.upper(), NAME
    backends._member_map_[NAME.upper()] = backends._value2member_map_[NAME] = member
    HookRegistry.register(_ROOT + _CLASSES.replace(":", "."), _class_for, HookType.AROUND)


def _add_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for name, hook, when in [
        (_PREFILL + "_init_kv_manager", _note_queue, HookType.BEFORE),
        (_DECODE + "_init_kv_manager", _note_queue, HookType.BEFORE),
        (_PREFILL + "create_sender", _start_sender, HookType.AFTER),
        (_DECODE + "_create_receiver_and_enqueue", _start_receiver, HookType.AFTER),
        (_IDLE, _rest, HookType.AFTER),
    ]:
        HookRegistry.register(_ROOT + name.replace(":", "."), hook, when)


def _class_for(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME:
        return original(transfer_backend, class_type)
    if _problem is not None:
        raise _problem
    return {
        "kvargs": _find(_BASE + "KVArgs"),
        "manager": _make_manager,
        "sender": Sender,
        "receiver": Receiver,
        "bootstrap_server": directory.Directory,
    }[class_type.value]


def _note_queue(queue: Any) -> None:
    global _starting
    _starting = queue


def _start_sender(_result: None, queue: Any, req: Any, *_: Any, **__: Any) -> None:
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.start(partial(prompt_of, req, queue.scheduler))


def _start_receiver(made: Any, queue: Any, req: Any, *_: Any, **__: Any) -> None:
    if isinstance(made.kv_receiver, Receiver):
        prompt = partial(prompt_of, req, queue.scheduler)
        made.kv_receiver.start(prompt, req.disagg_prefill_dp_rank)


def _rest(_result: None, scheduler: Any) -> None:
    """Only a rank that takes requests has a sleeper, and only with `--sleep-on-idle`."""
    requests = getattr(scheduler.idle_sleeper, "poller", None)
    if _rests is not None and requests is not None:
        _rests.sleep(partial(_poll_beside, requests))


def _poll_beside(poller: Any, descriptor: int, milliseconds: int) -> None:
    poller.register(descriptor, _ZMQ_POLLIN)
    poller.poll(milliseconds)
    poller.unregister(descriptor)


# Reading SGLang's state.


def _make_manager(args: Any, mode: Any, _server_args: Any, _is_mla: bool = False) -> Manager:
    global _rests
    if (version := _version("sglang")) != TESTED_VERSION:
        log.warning("kvferry was tested with SGLang %s, and this is %s", TESTED_VERSION, version)
    try:
        worker, may_rest = _worker(args, _starting), _may_rest()
    except (AttributeError, ImportError, TypeError) as error:
        raise _changed(error) from error
    manager = (PrefillManager if mode.value == "prefill" else DecodeManager)(worker)
    manager.kv_args = args
    _rests = manager.rest if may_rest else None
    return manager


def _may_rest() -> bool:
    """Not if other ranks would wait for this one, or if most rounds of the loop poll nothing."""
    from sglang.srt import runtime_context as context

    interval = context.get_disagg().disaggregation_decode_polling_interval
    return bool(context.get_parallel().attn_dp_size == interval == 1)


def _refuse_unsupported(has_paged_window: bool) -> None:
    from sglang.srt import runtime_context as context

    parallel, disagg = context.get_parallel(), context.get_disagg()
    stores = context.get_memory().hicache_storage_backend is not None
    for used, option in [
        (parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1, "context parallelism"),
        (context.get_memory().enable_hisparse, "--enable-hisparse"),
        (
            disagg.disaggregation_enable_kv_checksum,
            "--disaggregation-enable-kv-checksum (kvferry checks what it moves by itself)",
        ),
        # A pull fills a window's first page only from the window's first token on. Decode reads no
        # more than that, but would store the whole page for other servers.
        (
            has_paged_window and stores and disagg.disaggregation_mode == "decode",
            "--hicache-storage-backend on decode with a sliding window and --page-size above 1",
        ),
    ]:
        if used:
            raise InvalidArgumentError(f"kvferry's backend does not support {option}; turn it off")


def _worker(args: Any, queue: Any) -> Worker:
    from sglang.srt import runtime_context as context
    from sglang.srt.environ import envs
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
    from sglang.srt.utils.network import NetworkAddress

    parallel, serving, scheduler = context.get_parallel(), context.get_serving(), queue.scheduler
    pool, draft = queue.token_to_kv_pool, queue.draft_token_to_kv_pool
    place = str(pool.device).partition(":")[0]
    if place not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"the cache is on {place}; kvferry moves host and CUDA memory")
    if draft is not None:
        draft = _cache(draft, _draft_config(scheduler))
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(serving.host, serving.host)
    if parallel.node_rank > 0:
        host = NetworkAddress.parse(parallel.dist_init_addr).host
    storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    window = max(storage.retained_window_lengths().values(), default=None)
    _refuse_unsupported(window is not None and args.page_size > 1)
    target = _cache(pool, scheduler.model_config)._replace(window=window)
    return Worker(
        pieces=pools.describe(args, target, draft, parallel.attn_tp_size),
        page_size=args.page_size,
        metadata=metadata_of(queue.metadata_buffers),
        model=_model(scheduler, pool),
        directory=(host, context.get_disagg().disaggregation_bootstrap_port),
        http_port=serving.port,
        device=args.gpu_id if place == "cuda" else None,
        tp_rank=parallel.attn_tp_rank,
        tp_size=parallel.attn_tp_size,
        pp_rank=args.pp_rank,
        dp_rank=parallel.attn_dp_rank if parallel.dp_size == 1 else args.system_dp_rank or 0,
        dp_size=parallel.num_dp_ranks,
        follows_room=parallel.load_balance_method == "follow_bootstrap_room",
        bootstrap_timeout=min(envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(), _LONGEST_TIMEOUT),
        waiting_timeout=min(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get(), _LONGEST_TIMEOUT),
        gather=parallel.world_group.all_gather_object,
        event=partial(event_for, scheduler.device_module) if place == "cuda" else lambda _: None,
        failure=partial(_failure, _find("disaggregation.utils:ABORT_REASON_REQUEST")),
    )


def _failure(aborted: str, room: Any, why: str, error: Error | None) -> Exception:
    """SGLang knows an abort by its exact words."""
    reason = aborted if isinstance(error, CancelledError) else why
    failure: Exception = _find(_FAILURE)(room, reason, error is None)
    return failure


def _cache(pool: Any, config: Any) -> pools.Cache:
    return pools.Cache(pool, config.get_total_num_kv_heads(), config.get_swa_num_kv_heads(1))


def _draft_config(scheduler: Any) -> Any:
    # SGLang hands over the pool of the first runner.
    return scheduler.draft_worker._draft_model_runners()[0].model_config


def _model(scheduler: Any, pool: Any) -> dict[str, object]:
    from sglang.srt import runtime_context as context
    from sglang.srt.hf_transformers import get_config

    # The scheduler's own copy has been adjusted to this server's parallel layout.
    options, config = context.get_model(), scheduler.model_config
    original = get_config(
        options.model_path,
        trust_remote_code=options.trust_remote_code,
        revision=options.revision,
        model_override_args=config.model_override_args,
        model_config_parser=options.model_config_parser,
    )
    return {
        "path or revision": os.environ.get("KVFERRY_MODEL_ID")
        or [options.model_path, options.revision],
        "configuration": hashing.portable_config(original),
        "dtype": str(config.dtype),
        "quantization": [config.quantization, options.quantization_param_path],
        "cache dtype": pools.element_types(pool, scheduler.req_to_token_pool),
    }


def metadata_of(buffers: Any) -> Metadata:
    tensors = {it.data_ptr(): (name, it) for name, it in vars(buffers).items() if _is_tensor(it)}
    columns = {}
    for address, size, row_bytes in zip(*buffers.get_buf_infos(), strict=True):
        name, tensor = tensors[address]
        if tensor.device.type != "cpu":
            raise InvalidArgumentError(
                "SGLang's metadata is on a GPU; unset SGLANG_MOONCAKE_CUSTOM_MEM_POOL"
            )
        columns[name] = Column(address, size // row_bytes, row_bytes)
    return Metadata(columns)


def _is_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr")


def event_for(device: Any, transfer: object) -> object:
    """SGLang leaves an event on a sender if a forward pass may still be writing its next pages.

    In every other case, what was queued on the scheduler's own stream is all there is to wait for.
    """
    event = vars(transfer).pop("_next_send_wait_event", None)
    if event is None:
        event = device.Event()
        event.record(device.current_stream())
    return event


def prompt_of(req: Any, scheduler: Any) -> Prompt:
    import torch

    # After a retraction, prefill computes what decode had generated too, but for its last token.
    tokens = [*req.origin_input_ids, *req.output_ids[:-1]]
    embeddings, overrides = req.input_embeds, req.positional_embed_overrides
    adapter = None
    if req.lora_id is not None:
        # Each server makes up its own id for an adapter that is loaded while it runs.
        named = scheduler.tp_worker.model_runner.lora_manager.lora_refs[req.lora_id]
        adapter = named.lora_name, named.lora_path
    media = req.multimodal_inputs.mm_items if req.multimodal_inputs else ()
    facts = {
        "tokens": hashing.of_tokens(tokens),
        "token types": req.token_type_ids and hashing.of_tokens(req.token_type_ids),
        "bidirectional": req.bidir_prefix_len,
        "embeddings": None
        if embeddings is None
        else hashing.of_tensor(torch.as_tensor(embeddings)),
        "overrides": overrides and (overrides.positions, hashing.of_tensor(overrides.embeds)),
        "adapter": adapter,
        "media": [(item.hash, item.offsets) for item in media],
        "salt": req._user_cache_salt,
    }
    return Prompt(req.rid, len(tokens), facts)

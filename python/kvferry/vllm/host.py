"""The connector's hold on vLLM's cache manager, engine loop and model runner, beyond the connector
interface."""

import inspect
from collections.abc import Callable
from typing import Any

from ..errors import IncompatibleError
from .layout import BlockIds


class Cache:
    """vLLM's `KVCacheManager`, as the scheduler's `Host`."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.block_pool = manager.block_pool

    def blocks_of(self, request_id: str) -> BlockIds:
        blocks: BlockIds = self._manager.get_block_ids(request_id)
        return blocks

    def restart(self, request: Any) -> None:
        """What vLLM does with a failed load under `recompute`. It has one policy for all loads."""
        self._manager.free(request)
        request.num_computed_tokens = 0

    def keep_out_of_prefix_cache(self, request_id: str, group: int, entries: int) -> None:
        """vLLM passes over the first entries of a table if it counts them as cached already."""
        manager = self._manager.coordinator.single_type_managers[group]
        manager.num_cached_block[request_id] = entries


class Loop:
    """The engine's loop, which sleeps on its queue of inputs while it has no requests.

    vLLM gives a connector no way to wake it. The engine is the caller of the connector's handshake,
    so this must be made during that call. Where there is no such loop, `found` is false, and the
    engine must be kept stepping instead.
    """

    def __init__(self, wakeup: object) -> None:
        self._wakeup = wakeup
        self._engine = _caller_with("input_queue", "is_running")

    @property
    def found(self) -> bool:
        return self._engine is not None

    @property
    def may_sleep(self) -> bool:
        """An engine that is shutting down exits as soon as it has nothing to do."""
        return self.found and bool(self._engine.is_running())

    def wake(self) -> None:
        if self.found and self._engine.input_queue.empty():
            self._engine.input_queue.put_nowait((self._wakeup, None))


def before_each_step(prepare: Callable[[Any], None]) -> None:
    """Calls `prepare` with each step's connector metadata, before the step changes any block.

    vLLM's `handle_preemptions` promises that, but in 0.31 and 0.32 its V2 model runner zeroes and
    copies new blocks first, and a decoder could read those from an offer that is still open. The
    runner is the caller of `register_kv_caches`, so this must be called during that.
    """
    runner = _caller_with("execute_model")
    if runner is None:
        raise IncompatibleError(
            "KvferryConnector cannot find this vLLM's model runner, and so could not end an offer "
            "before its blocks are reused; use a version of vLLM that the manual lists"
        )
    execute = runner.execute_model

    def execute_model(scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        prepare(scheduler_output.kv_connector_metadata)
        return execute(scheduler_output, *arguments, **options)

    runner.execute_model = execute_model


def _caller_with(*attributes: str) -> Any:
    """The nearest object that has them and a method on the stack, or None."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if all(hasattr(caller, name) for name in attributes):
            return caller
        frame = frame.f_back
    return None

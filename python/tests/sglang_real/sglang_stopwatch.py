"""An SGLang plugin for the benchmark. It logs when a prefill ends and when a step starts."""

import os
import time


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def log(event):
        os.write(2, f"\nstopwatch {event} {time.monotonic()}\n".encode())

    def step(_scheduler, batch, *_, **__):
        if batch.forward_mode.is_decode():
            log("step")

    HookRegistry.register(
        "sglang.srt.observability.req_time_stats.SchedulerReqTimeStats.set_prefill_finished_time",
        lambda *_, **__: log("prefilled"),
        HookType.BEFORE,
    )
    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.run_batch", step, HookType.BEFORE
    )

"""`sglang.launch_server`, but its processes are forked, which saves each of them the imports."""

import multiprocessing
import runpy
import sys


def _absorb_mla():
    """SGLang would give PyTorch's attention a form of MLA that only its GPU kernels have."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    if any(argument.endswith("/mla") for argument in sys.argv):
        _absorb_mla()
    runpy.run_module("sglang.launch_server", run_name="__main__")

"""`sglang.launch_server`, but its processes are forked, which saves each of them the imports.

It also fills two gaps in SGLang's attention in plain PyTorch, the only one that runs here.
"""

import multiprocessing
import runpy
import sys


def _absorb_mla():
    """SGLang would give PyTorch's attention a form of MLA that only its GPU kernels have."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


def _pad_batches():
    """Data-parallel attention asks for the length of the sequences that it pads batches with."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    if any(argument.endswith("/mla") for argument in sys.argv):
        _absorb_mla()
    if "--attn-dp-size" in sys.argv:
        _pad_batches()
    runpy.run_module("sglang.launch_server", run_name="__main__")

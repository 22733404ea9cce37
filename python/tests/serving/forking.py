"""vLLM's API server, which forks its engine and workers as it does on a GPU.

On a CPU it would start each afresh, and importing vLLM takes most of the time of a small server.
"""

import multiprocessing
import runpy

if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _=None: context
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")

"""Starts vLLM's API servers by forking, since importing vLLM takes most of a small server's time.

A server also forks its engine and workers, as on a GPU. On a CPU it would start each afresh.
"""

import multiprocessing
import os
import runpy
import sys

SERVER = "vllm.entrypoints.openai.api_server"


class Forked:
    """A server in a process group of its own, with as much of `Popen` as the tests use."""

    def __init__(self, options, log, env):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([SERVER, "vllm.v1.worker.cpu_worker"])
        self._process = context.Process(target=_become, args=(options, log, env))
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


def _become(options, log, env):
    os.setpgid(0, 0)
    os.environ.update(env)
    with open(log, "a") as file:
        for output in (1, 2):
            os.dup2(file.fileno(), output)
    sys.argv[1:] = options
    _serve()


def _serve():
    from vllm.model_executor.models import registry

    # vLLM would import a model's class in a new process, to keep CUDA out of this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    context = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _=None: context
    runpy.run_module(SERVER, run_name="__main__")


if __name__ == "__main__":
    _serve()

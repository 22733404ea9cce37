"""Real vLLM servers on the CPU."""

import contextlib
import json
import os
import random
import re
import secrets
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import forking

from harness import eventually

ROOT = Path(__file__).parents[3]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGS = ROOT / ".cache/vllm/logs"
OPTIONS = (
    f"--host 127.0.0.1 --tokenizer {MODEL} --dtype float32 --enforce-eager --max-model-len 2048 "
    "--kv-cache-memory-bytes 536870912 --gpu-memory-utilization 0.1"
)
# A lone worker then lives in its engine's process, as it does on a GPU, and starts sooner.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# For the PYTHONPATH of a server that loads NIXL.
NIXL_FIRST = Path(__file__).with_name("nixl_first")
_PORTS = iter(random.sample(range(20_000, 32_000), 2000))
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """One below those that the kernel gives out, which is also as high as Dynamo allows."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def connector(agent, policy="recompute", **settings):
    return {
        "kv_connector": "KvferryConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"socket": agent.socket, **settings},
    }


class Service:
    """A process group that serves HTTP. `arguments` are Python's, and get a free `--port`
    unless the caller has arranged for a `port`."""

    def __init__(self, name, *arguments, env=None, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        LOGS.mkdir(parents=True, exist_ok=True)
        self.log = LOGS / f"{name}.log"
        self.log.write_text("")
        arguments = [*arguments, *([] if port else [f"--port={self.port}"])]
        self.process = self._launch(arguments, os.environ | (env or {}))

    def _launch(self, arguments, env):
        with self.log.open("a") as log:
            command = [sys.executable, *arguments]
            return subprocess.Popen(command, stdout=log, stderr=log, env=env, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # A fork that has only just started has no group yet.
        if self.process.poll() is None:
            os.kill(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.wait()

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def answers(self):
        assert self.process.poll() is None, self.log.read_text()[-6000:]
        with contextlib.suppress(OSError):
            return self.call("/health")[0] in (200, 404)

    def wait_until_ready(self):
        eventually(self.answers, 1500)

    def call(self, path, body=None, timeout=600, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json", **(headers or {})}
        )
        try:
            with HTTP.open(request, timeout=timeout) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def attempt(self, prompt, params=None, timeout=600, headers=None, **options):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "kv_transfer_params": params}
        return self.call("/v1/completions", body | options, timeout, headers)

    def complete(self, prompt, params=None, **options):
        status, text = self.attempt(prompt, params, **options)
        assert status == 200, text
        return json.loads(text)

    def texts(self, prompt, params=None, **options):
        return [choice["text"] for choice in self.complete(prompt, params, **options)["choices"]]

    def tokens(self, prompt, params=None, **options):
        answer = self.complete(prompt, params, return_token_ids=True, ignore_eos=True, **options)
        return [choice["token_ids"] for choice in answer["choices"]]

    def metric(self, name, label=""):
        found = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", self.call("/metrics")[1], re.M)
        assert found, f"the server has no metric {name} {label}"
        return sum(map(float, found))


class Server(Service):
    def __init__(self, name, transfer, options="", env=None, model=MODEL):
        options = [*f"{OPTIONS} {options}".split(), f"--kv-transfer-config={json.dumps(transfer)}"]
        super().__init__(name, f"--model={model}", *options, env=ONE_PROCESS | (env or {}))

    def _launch(self, arguments, env):
        # A fork could not import other packages than its parent has.
        if env["PYTHONPATH"] != os.environ["PYTHONPATH"]:
            return super()._launch([forking.__file__, *arguments], env)
        return forking.Forked(arguments, self.log, env)

    def prefill(self, prompt, **options):
        options["max_tokens"] = 1
        return self.complete(prompt, {"do_remote_decode": True}, **options)["kv_transfer_params"]

    def alone(self, prompt, **options):
        """The tokens of a single server. A salt keeps the prompt out of its prefix cache."""
        return self.tokens(prompt, cache_salt=secrets.token_hex(), **options)

    def prompt_tokens(self):
        """How many the server has computed, and how many it has loaded."""
        sources = ("local_compute", "external_kv_transfer")
        return [self.metric("prompt_tokens_by_source_total", source) for source in sources]


def example_router(prefill, decode):
    ends = f"--prefill={prefill.url}", f"--decode={decode.url}"
    return Service("router", ROOT / "examples/vllm/router.py", *ends)


def vllm_router(prefill, decode):
    ends = "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
    local = "--host=127.0.0.1", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"
    quick = "--worker-startup-check-interval=1"
    return Service("vllm-router", "-m", "vllm_router.launch_router", *ends, *local, quick)


def start(stack, *services):
    """They end with the `ExitStack`."""
    for service in services:
        stack.enter_context(service)
    for service in services:
        service.wait_until_ready()
    return services


def new_prompt(length, seed=None):
    return random.Random(seed).choices(range(300, 3000), k=length)


def cpu_seconds(servers, agents=()):
    groups, pids = ({each.process.pid for each in some} for some in (servers, agents))
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            if int(fields[2]) in groups or int(stat.parent.name) in pids:
                ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def counting(server):
    count, before = SimpleNamespace(), server.prompt_tokens()
    yield count
    count.computed, count.loaded = (
        b - a for a, b in zip(before, server.prompt_tokens(), strict=True)
    )

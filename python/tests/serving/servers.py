"""Real vLLM servers on the CPU."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from harness import eventually

ROOT = Path(__file__).parents[3]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGS = ROOT / ".cache/vllm/logs"
OPTIONS = (
    f"--host 127.0.0.1 --tokenizer {MODEL} --dtype float32 --enforce-eager --max-model-len 2048 "
    "--kv-cache-memory-bytes 536870912 --gpu-memory-utilization 0.1"
)
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connector(agent, policy="recompute", **settings):
    return {
        "kv_connector": "KvferryConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"socket": agent.socket, **settings},
    }


class Service:
    """A process group that serves HTTP. `arguments` are Python's."""

    def __init__(self, name, *arguments, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        LOGS.mkdir(parents=True, exist_ok=True)
        self.log = LOGS / f"{name}.log"
        command = [sys.executable, *arguments, f"--port={self.port}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {}), process_group=0
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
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

    def call(self, path, body=None, timeout=600):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with HTTP.open(request, timeout=timeout) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def attempt(self, prompt, params=None, timeout=600, **options):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "kv_transfer_params": params}
        return self.call("/v1/completions", body | options, timeout)

    def complete(self, prompt, params=None, **options):
        status, text = self.attempt(prompt, params, **options)
        assert status == 200, text
        return json.loads(text)

    def texts(self, prompt, params=None, **options):
        return [choice["text"] for choice in self.complete(prompt, params, **options)["choices"]]


class Server(Service):
    def __init__(self, name, transfer, options="", env=None, model=MODEL):
        module = ["-m", "vllm.entrypoints.openai.api_server", f"--model={model}"]
        options = [*f"{OPTIONS} {options}".split(), f"--kv-transfer-config={json.dumps(transfer)}"]
        super().__init__(name, *module, *options, env=env)

    def prefill(self, prompt, **options):
        options["max_tokens"] = 1
        return self.complete(prompt, {"do_remote_decode": True}, **options)["kv_transfer_params"]

    def metric(self, name, label=""):
        found = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", self.call("/metrics")[1], re.M)
        assert found, f"the server has no metric {name} {label}"
        return sum(map(float, found))

    def prompt_tokens(self):
        """How many the server has computed, and how many it has loaded."""
        sources = ("local_compute", "external_kv_transfer")
        return [self.metric("prompt_tokens_by_source_total", source) for source in sources]


@contextlib.contextmanager
def counting(server):
    count, before = SimpleNamespace(), server.prompt_tokens()
    yield count
    count.computed, count.loaded = (
        b - a for a, b in zip(before, server.prompt_tokens(), strict=True)
    )

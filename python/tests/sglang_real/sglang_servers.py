"""Real SGLang servers on the CPU, with their agents and their router."""

import contextlib
import hashlib
import importlib.util
import itertools
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from importlib.metadata import version
from pathlib import Path

import pytest

from harness import eventually

HOME = Path(__file__).parents[3] / ".cache/sglang"
SMOL = os.environ.get("KVFERRY_MODEL_DIR")
OPTIONS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --dtype float32 "
    "--max-total-tokens 4096 --context-length 2048 --max-running-requests 8 --host 127.0.0.1 "
    "--disable-overlap-schedule --grammar-backend none --sleep-on-idle --enable-metrics"
)
# Among a server's options, this takes back one of those above. SGLang has no flag for that.
OVERLAP = "overlap-schedule"
LEASE = 5
# SGLang lets only an administrator pause a server.
ADMIN_KEY = secrets.token_hex(8)
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The namespace is the tests' own. SGLang takes some ports just above those that it is given.
_PORTS = itertools.count(10_000, 20)


class Process:
    """A process group that can be killed and started again, with one log."""

    def __init__(self, name, command, env=None):
        self.command, self.env = [str(part) for part in command], os.environ | (env or {})
        self.log = HOME / f"logs/{name}.log"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=self.env, process_group=0
            )

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.wait()

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log.read_text()[-5000:]
            return self.answers() or time.sleep(0.3)

        eventually(ready, 900)


class Agent(Process):
    def __init__(self, name, folder, transport):
        self.socket = f"{folder}/{name}.sock"
        options = ["--socket", self.socket, "--identity", f"{folder}/identity"]
        options += ["--listen", f"127.0.0.1:{next(_PORTS)}", "--transport", transport]
        super().__init__(name, ["kvferry", "agent", *options])

    def answers(self):
        command = ["kvferry", "status", "--socket", self.socket, "--json"]
        answer = subprocess.run(command, capture_output=True, check=False)
        return json.loads(answer.stdout) if answer.returncode == 0 else None

    def transfers(self):
        command = ["kvferry", "status", "--socket", self.socket, "--transfers", "--json"]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


class Service(Process):
    def __init__(self, name, module, options, env=None):
        self.port = next(_PORTS)
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", module, "--port", self.port, *options.split()]
        super().__init__(name, command, env)

    def call(self, path, body=None, timeout=200):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        try:
            request = urllib.request.Request(self.url + path, data, headers)
            with HTTP.open(request, timeout=timeout) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def attempt(self, tokens, new=6, timeout=200, **fields):
        sampling = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        return self.call("/generate", body | fields, timeout)

    def generate(self, tokens, new=6, **fields):
        return parse(self.attempt(tokens, new, **fields))


def parse(response):
    """The new tokens and their log-probabilities."""
    status, text = response
    assert status == 200, text
    found = json.loads(text)["meta_info"]["output_token_logprobs"]
    return [token for _, token, _ in found], [logprob for logprob, _, _ in found]


def _unused_models():
    """Each rank would otherwise spend seconds on importing them."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
    used = re.compile(r"(llama|deepseek_v2|gemma2|lfm2)$")
    return ",".join(path.stem for path in folder.iterdir() if not used.match(path.stem))


class Server(Service):
    def __init__(self, name, model, options="", env=None, fork=True):
        options = f"--model-path {model} {OPTIONS} --admin-api-key {ADMIN_KEY} {options}"
        # By default, recurrent states would take half of the machine's memory.
        options += " --max-mamba-cache-size 64"
        if "--dp " not in options:  # Each replica needs a port of its own.
            options += f" --nccl-port {next(_PORTS)}"
        if OVERLAP in options.split():
            options = " ".join(it for it in options.split() if not it.endswith(OVERLAP))
        env = {
            "SGLANG_DISABLED_MODEL_ARCHS": _unused_models(),
            # Otherwise the state is rounded after each chunk, and chunks change the answer.
            "SGLANG_MAMBA_CONV_DTYPE": "float32",
            **(env or {}),
        }
        super().__init__(name, "sglang_forking" if fork else "sglang.launch_server", options, env)

    def answers(self):
        with contextlib.suppress(OSError):
            return self.call("/health")[0] == 200

    def metric(self, name):
        found = re.findall(rf"^sglang:{name}{{.*}} (\S+)$", self.call("/metrics")[1], re.M)
        return sum(map(float, found))

    def is_idle(self):
        """SGLang flushes only with every queue empty, and exits if pages are then missing."""
        return self.call("/flush_cache", {})[0] == 200 or time.sleep(0.2)


class Router(Service):
    def __init__(self, name, prefill, bootstrap_port, decode):
        options = (
            f"--pd-disaggregation --prefill {prefill.url} {bootstrap_port} --decode {decode.url} "
            f"--host 127.0.0.1 --prometheus-host 127.0.0.1 --prometheus-port {next(_PORTS)} "
            # A retry would hide a failure.
            "--disable-retries --disable-circuit-breaker --health-failure-threshold 1000"
        )
        super().__init__(name, "sglang_router.launch_router", options)

    def answers(self):
        with contextlib.suppress(OSError):
            return self.call("/readiness")[0] == 200


class Deployment(contextlib.ExitStack):
    """A prefill and a decode server, each with an agent, behind a router."""

    fork = True
    """With False, the servers start exactly as a user's do, which takes three times as long."""

    def __init__(self, name, model, prefill="", decode="", backend="kvferry", transport="tls"):
        super().__init__()
        self.name, self.model, self.backend = name, model, backend
        self.options, self.transport = (prefill, decode), transport
        self.bootstrap_port = next(_PORTS)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _own(self, process):
        self.callback(process.kill)
        return process

    def _start(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        subprocess.run(["kvferry", "certs", f"{folder}/identity"], check=True, capture_output=True)
        self.agents = [
            self._own(Agent(f"{self.name}-{role}-agent", folder, self.transport))
            for role in ("prefill", "decode")
            if self.backend == "kvferry"
        ]
        self.prefill = self._server(
            folder, "prefill", f"--disaggregation-bootstrap-port {self.bootstrap_port}", 0
        )
        self.decode = self._server(
            folder, "decode", "--disaggregation-decode-retraction-backup cpu_tensor", 1
        )
        self.prefill.wait_until_ready()
        self.decode.wait_until_ready()
        router = Router(f"{self.name}-router", self.prefill, self.bootstrap_port, self.decode)
        self.router = self._own(router)
        self.router.wait_until_ready()

    def _server(self, folder, role, options, index):
        options += f" --disaggregation-mode {role} --disaggregation-transfer-backend {self.backend}"
        env = {
            "KVFERRY_SOCKET": f"{folder}/{self.name}-{role}-agent.sock",
            "KVFERRY_SGLANG_LEASE": str(LEASE),
        }
        name = f"{self.name}-{role}"
        options += f" {self.options[index]}"
        return self._own(Server(name, self.model, options, env, self.fork))

    def room(self, room=None):
        """What the router adds to a request, for tests that post to the servers themselves."""
        room = random.getrandbits(62) + 1 if room is None else room
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
        return address | {"bootstrap_room": room}

    def use_transport(self, transport):
        for agent in self.agents:
            agent.kill()
            agent.command[-1] = transport
            agent.start()
        self.wait_until_connected()

    def wait_until_connected(self):
        """A worker takes a moment to find an agent that has come back."""
        for agent in self.agents:
            eventually(lambda agent=agent: (agent.answers() or {}).get("workers"))

    def wait_until_idle(self, seconds=30):
        eventually(self.prefill.is_idle, seconds)
        if "--pp-size" not in self.options[1]:  # A flush hangs a decode server that has stages.
            eventually(self.decode.is_idle, seconds)

        def held():
            statuses = [agent.answers() for agent in self.agents]
            return [(it["offers"], it["pulls"], it["held_blocks"]) for it in statuses]

        # The secret of each of prefill's replicas is always on offer, in one block.
        replicas = 2 if "--dp 2" in self.options[0] else 1
        eventually(lambda: held() == [(replicas, 0, replicas), (0, 0, 0)])


def prompt(length, seed=0, vocabulary=1000):
    """Prompts of one seed begin alike."""
    numbers = random.Random(seed)
    return [numbers.randrange(10, vocabulary) for _ in range(length)]


def single_server_answers(name, model, prompts, new=6):
    """They are kept beside the installation, since a server takes a minute to start."""
    weights = Path(model, "model.safetensors").stat().st_mtime
    question = repr([version("sglang"), OPTIONS, str(model), weights, prompts, new])
    kept = HOME / f"answers/{hashlib.sha256(question.encode()).hexdigest()}.json"
    if not kept.exists():
        server = Server(f"{name}-single", model)
        try:
            server.wait_until_ready()
            answers = [server.generate(tokens, new) for tokens in prompts]
        finally:
            server.kill()
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(answers))
    return json.loads(kept.read_text())


def assert_same(answers, expected):
    for (tokens, logprobs), (right_tokens, right_logprobs) in zip(answers, expected, strict=True):
        assert tokens == right_tokens
        assert logprobs == pytest.approx(right_logprobs, abs=5e-4)

"""Time to first token and idle CPU of KvferryConnector, beside NixlConnector.

Both move float32 pages with NIXL over loopback TCP. The pairs of servers run one after the other,
since an idle NixlConnector would take a core from the other pair.
"""

import contextlib
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from servers import Server, connector, counting, free_port

from harness import start_agents

LENGTHS = 128, 1024
REPEATS = 5
IDLE_SECONDS = 10


def kvferry_pair(stack):
    agents = stack.enter_context(start_agents(transport="tcp"))
    return [(connector(agent, "fail"), {}) for agent in agents], agents


def nixl_pair(stack):
    # Loaded after conda's torch, NIXL's bindings crash the server.
    hook = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (hook / "sitecustomize.py").write_text("import nixl_cu12._bindings")
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    env = {"PYTHONPATH": str(hook), "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
    ports = [{"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} for _ in range(2)]
    return [(transfer, env | port) for port in ports], []


def cpu_seconds(servers, agents):
    groups, pids = ({each.process.pid for each in some} for some in (servers, agents))
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            if int(fields[2]) in groups or int(stat.parent.name) in pids:
                ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def first_token(prefill, decode, prompt):
    """Seconds in all, and from the request to decode."""
    with counting(decode) as count:
        start = time.perf_counter()
        params = prefill.prefill(prompt)
        handed = time.perf_counter()
        decode.complete(prompt, params, max_tokens=1)
        end = time.perf_counter()
    assert count.loaded >= len(prompt) - 1, "decode computed the prompt itself"
    return end - start, end - handed


def measure(name, pair):
    chosen = random.Random(0)
    with contextlib.ExitStack() as stack:
        sides, agents = pair(stack)
        servers = [
            stack.enter_context(Server(f"bench-{name}-{side}", transfer, env=env))
            for side, (transfer, env) in enumerate(sides)
        ]
        for server in servers:
            server.wait_until_ready()
        first_token(*servers, chosen.choices(range(300, 3000), k=64))

        for length in LENGTHS:
            prompts = (chosen.choices(range(300, 3000), k=length) for _ in range(REPEATS))
            times = [first_token(*servers, prompt) for prompt in prompts]
            whole, decoding = (
                f"{statistics.median(some) * 1000:.0f} ms "
                f"({min(some) * 1000:.0f} to {max(some) * 1000:.0f})"
                for some in zip(*times, strict=True)
            )
            print(f"{name}: {length} tokens: first token in {whole}, of which decode {decoding}")

        time.sleep(2)
        before = cpu_seconds(servers, agents)
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(servers, agents) - before) / IDLE_SECONDS
        print(f"{name}: idle, both servers and any agents use {share:.1%} of a core", flush=True)


if __name__ == "__main__":
    measure("KvferryConnector", kvferry_pair)
    measure("NixlConnector", nixl_pair)

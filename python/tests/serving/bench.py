"""Time to first token on a slow link, beside NixlConnector; and the cost of holding and draining.

Both connectors move float32 pages with NIXL over TCP, on the loopback of a network namespace of
their own. All traffic there but HTTP is slowed, until a transfer takes half as long as its prefill.
The pairs of servers run one after the other, since an idle NixlConnector takes a core.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from servers import (
    MODEL,
    NIXL_FIRST,
    Server,
    connector,
    counting,
    cpu_seconds,
    free_port,
    new_prompt,
    start,
)

from harness import eventually, start_agents

TOKENS = 1024
TOKEN_BYTES = 46_080
REPEATS = 5
IDLE_SECONDS = 8
IDENTITY = "remote_engine_id", "remote_host", "remote_port", "tp_size"
MOST_EXPOSED, MOST_HELD, MOST_DRAINED = 0.2, 0.1, 0.1


class Timing(NamedTuple):
    first_token: float
    after_prefill: float
    """From prefill's answer to decode's."""


def shown(seconds):
    low, middle, high = (1000 * pick(seconds) for pick in (min, statistics.median, max))
    return f"{middle:.0f} ms ({low:.0f} to {high:.0f})"


def in_turn(prefill, decode, prompt):
    began = time.perf_counter()
    params = prefill.prefill(prompt)
    handed = time.perf_counter()
    decode.complete(prompt, params, max_tokens=1)
    end = time.perf_counter()
    return Timing(end - began, end - handed)


def at_once(identity, prefill, decode, prompt):
    """As vllm-router posts."""
    name = uuid.uuid4().hex
    options = {"headers": {"X-Request-Id": name}, "max_tokens": 1}
    params = {**identity, "do_remote_prefill": True, "remote_request_id": name}
    with ThreadPoolExecutor(1) as thread:
        began = time.perf_counter()
        answer = thread.submit(decode.complete, prompt, params, **options)
        prefill.complete(prompt, {"do_remote_decode": True}, **options)
        handed = time.perf_counter()
        answer.result()
    end = time.perf_counter()
    return Timing(end - began, end - handed)


def measure(title, post, prefill, decode):
    """The medians."""
    with counting(decode) as count:
        timings = [post(prefill, decode, new_prompt(TOKENS)) for _ in range(REPEATS)]
    assert count.loaded >= REPEATS * (TOKENS - 1), "decode computed a prompt itself"
    whole, tail = zip(*timings, strict=True)
    print(f"{title}: first token in {shown(whole)}, after prefill's answer {shown(tail)}")
    return Timing(statistics.median(whole), statistics.median(tail))


@contextlib.contextmanager
def slow_link(bytes_per_second, servers):
    def tc(command):
        subprocess.run(["tc", *command.split()], check=True)

    tc("qdisc add dev lo root handle 1: htb default 1")
    rate = f"rate {bytes_per_second * 8:.0f}bit burst 128k cburst 128k quantum 65536"
    tc(f"class add dev lo parent 1: classid 1:1 htb {rate}")
    for port in (f"{end} {server.port}" for server in servers for end in ("sport", "dport")):
        tc(f"filter add dev lo parent 1: protocol ip u32 match ip {port} 0xffff flowid 1:0")
    yield
    tc("qdisc del dev lo root")


def core_share(servers, agents=()):
    time.sleep(1)
    before = cpu_seconds(servers, agents)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(servers, agents) - before) / IDLE_SECONDS


def streaming(prefill, decode):
    """The link's rate, the streamed timing, and the share of the transfer that it exposes."""
    params = prefill.prefill([504])
    identity = {name: params[name] for name in IDENTITY}
    fast = measure("KvferryConnector, full speed, in turn", in_turn, prefill, decode)
    rate = TOKENS * TOKEN_BYTES / ((fast.first_token - fast.after_prefill) / 2)
    print(f"The slow link carries {rate / 1e6:.1f} MB/s")
    with slow_link(rate, [prefill, decode]):
        before = decode.metric("kvferry_load_seconds_sum")
        slow = measure("KvferryConnector, slow link, in turn", in_turn, prefill, decode)
        transfer = (decode.metric("kvferry_load_seconds_sum") - before) / REPEATS
        title = "KvferryConnector, slow link, streamed"
        streamed = measure(title, lambda *rest: at_once(identity, *rest), prefill, decode)
    print(f"A transfer takes {transfer * 1000:.0f} ms on it")
    # What is left of the time after prefill's answer is decode's own step.
    return rate, streamed, (streamed.after_prefill - (slow.after_prefill - transfer)) / transfer


def holding(prefill, decode, agents):
    """The share of a core that an offer adds to prefill and its agent."""
    idle = core_share([prefill], agents[:1])
    prompt = new_prompt(128)
    params = prefill.prefill(prompt)
    held = core_share([prefill], agents[:1])
    assert prefill.metric("kvferry_held_blocks")
    decode.complete(prompt, params, max_tokens=1)
    print(f"Prefill and its agent use {idle:.1%} of a core when idle, and {held:.1%} with an offer")
    print(f"KvferryConnector: idle, all use {core_share([prefill, decode], agents):.1%} of a core")
    return held - idle


def draining(prefill, decode, agent):
    """The seconds that a drained agent adds to a prefill and a recompute."""
    params = prefill.prefill([504])
    agent.process.terminate()
    eventually(lambda: agent.process.poll() is not None, 60)
    stale = at_once({name: params[name] for name in IDENTITY}, prefill, decode, new_prompt(128))
    print(f"Drained, posted at once by a router that does not know yet: {stale.first_token:.2f} s")
    drained, plain = [], []
    for _ in range(2 * REPEATS + 1):
        drained.append(in_turn(prefill, decode, new_prompt(128)).first_token)
        prompt, began = new_prompt(128), time.perf_counter()
        for server in (prefill, decode):
            server.complete(prompt, max_tokens=1)
        plain.append(time.perf_counter() - began)
    print(f"Drained, 128 tokens: {shown(drained)}; a prefill and a recompute: {shown(plain)}")
    return statistics.median(drained) - statistics.median(plain)


def nixl(rate):
    with contextlib.ExitStack() as stack:
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_both",
            "kv_buffer_device": "cpu",
        }
        env = {"PYTHONPATH": str(NIXL_FIRST), "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
        env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
        ports = [{"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} for _ in range(2)]
        pair = [Server(f"bench-nixl-{n}", transfer, env=env | it) for n, it in enumerate(ports)]
        in_turn(*start(stack, *pair), new_prompt(64))
        with slow_link(rate, pair):
            timing = measure("NixlConnector, slow link, in turn", in_turn, *pair)
        print(f"NixlConnector: idle, both servers use {core_share(pair):.1%} of a core")
    return timing


def main():
    with contextlib.ExitStack() as stack:
        agents = stack.enter_context(start_agents(transport="tcp"))
        transfers = [connector(agent, "fail", stream=True, retry_window=0) for agent in agents]
        pair = [Server(f"bench-kvferry-{n}", each) for n, each in enumerate(transfers)]
        in_turn(*start(stack, *pair), new_prompt(64))
        rate, streamed, exposed = streaming(*pair)
        held = holding(*pair, agents)
        drained = draining(*pair, agents[0])
    ratio = streamed.first_token / nixl(rate).first_token
    targets = {
        f"Streaming leaves {exposed:.1%} of the transfer exposed": exposed <= MOST_EXPOSED,
        f"The first token takes {ratio:.2f} times as long as NixlConnector's": ratio < 1,
        f"An offer costs {held:.1%} of a core": held < MOST_HELD,
        f"A drained agent costs {drained * 1000:.0f} ms": drained <= MOST_DRAINED,
    }
    for result, met in targets.items():
        print(f"{'met' if met else 'MISSED':6} {result}")
    return not all(targets.values())


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        sys.exit(main())
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    as_root = ["--map-root-user"] if os.geteuid() else []
    os.execvp("unshare", ["unshare", *as_root, "--net", sys.executable, "-u", __file__, "--inside"])

"""Real agents and workers, started from the rendered pods, move a cache."""

import copy
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from chart import RDMA, SGLANG, VLLM, manual_blocks, manual_commands, manual_release, pods, render
from cluster import Cluster, Pod

pytestmark = pytest.mark.skipif(
    "KVFERRY_TEST_PODS" not in os.environ, reason="pods run only under scripts/test-chart, as root"
)
WORKER = ["python3", "/opt/image/worker.py"]
IPC_LOCK = 1 << 14


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """The Secret that the manual makes."""
    folder = tmp_path_factory.mktemp("identity")
    (arguments,) = manual_commands("kvferry certs ")
    subprocess.run(["kvferry", "certs", *shlex.split(arguments)], cwd=folder, check=True)
    (secret,) = manual_commands("kubectl create secret generic ")
    return {secret.split()[0]: [folder / it for it in re.findall(r"--from-file=(\S+)", secret)]}


@pytest.fixture
def cluster(tmp_path, secrets):
    cluster = Cluster(tmp_path, secrets)
    yield cluster
    cluster.close()


def node_agents(cluster, objects):
    nodes = [cluster.add_host(f"10.0.0.{number}") for number in [1, 2]]
    agents = [Pod(cluster, node, pods(objects)["agent"]).start() for node in nodes]
    for agent in agents:
        agent.wait_for_probes()
    return nodes, agents


def servers(cluster, nodes, objects):
    pair = zip(nodes, ["prefill", "decode"], strict=True)
    return [Pod(cluster, node, pods(objects)[role]).start(WORKER) for node, role in pair]


def transfer(prefill, decode, seed="first"):
    ticket = prefill.ask(f"offer {seed}")
    transport = decode.ask(f"pull {seed} {ticket}")
    assert prefill.answer() == "released"
    return transport


def identity(container):
    return int(container.status("Uid")[0]), int(container.status("CapEff")[0], 16)


def test_servers_that_are_not_root_use_node_agents_and_outlive_them(cluster):
    nodes, agents = node_agents(cluster, manual_release("kvferry"))
    prefill, decode = servers(cluster, nodes, manual_release("vllm"))
    assert transfer(prefill, decode) == "tls"
    assert [identity(it) for it in [agents[0], prefill]] == [(0, IPC_LOCK), (2000, 0)]

    (doctor,) = manual_commands("kubectl exec daemonset/kvferry -- ")
    assert "every byte verified" in agents[1].execute(shlex.split(doctor))

    assert agents[1].terminate() == 0
    agents[1].pod.start().wait_for_probes()
    assert transfer(prefill, decode, "second") == "tls"


def test_the_manuals_own_pod_transfers_but_is_refused_outside_the_group(cluster):
    nodes, _ = node_agents(cluster, manual_release("kvferry"))
    member = yaml.safe_load(manual_blocks("yaml")[0])
    user = {"runAsUser": 4321, "runAsGroup": 4321, "capabilities": {"drop": ["ALL"]}}
    member["containers"][0]["securityContext"] = user
    assert transfer(*(Pod(cluster, it, {"spec": member}).start(WORKER) for it in nodes)) == "tls"

    outsider = copy.deepcopy(member)
    del outsider["securityContext"]["supplementalGroups"]
    refused = Pod(cluster, nodes[0], {"spec": outsider}).start(WORKER)
    assert refused.process.wait() != 0
    assert "permission denied" in refused.log.read_text().lower()


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_sidecars_transfer_with_no_root_and_keep_their_key(cluster, ipv6):
    if ipv6 and not Path("/proc/net/if_inet6").exists():
        pytest.skip("this kernel has no IPv6")
    cluster.ipv6 = ipv6
    prefill, decode = servers(cluster, [cluster.add_host()] * 2, manual_release("sglang"))
    assert transfer(prefill, decode) == "tls"
    (agent,) = decode.pod.sidecars
    assert [identity(it) for it in [agent, decode]] == [(65532, 0), (2000, 0)]
    assert "tls.key" in agent.execute(["ls", "-R", "/etc", "/run"])
    assert "tls.key" not in decode.execute(["ls", "-R", "/etc", "/run"])


def test_a_sidecar_that_asks_for_cards_may_lock_memory_and_steps_down_without_them(cluster):
    objects = render(f"{VLLM} {RDMA} --set mode=sidecar,gpu.access=nri")
    prefill, decode = servers(cluster, [cluster.add_host()] * 2, objects)
    assert transfer(prefill, decode) == "tls"
    assert identity(decode.pod.sidecars[0]) == (0, IPC_LOCK)


def test_changed_values_reach_the_agent_and_nixl_runs_in_its_container(cluster):
    objects = render(
        f"{SGLANG} --set agent.transport={{tcp,quic}},agent.interface=eth0,agent.port=7500 "
        "--set agent.metricsPort=9500,agent.allowPeers={10.0.0.1,fd00::/64},agent.drainSeconds=0 "
        "--set agent.logFormat=text,serving.user=3000 --set-json socketGroup=2000000"
    )
    nodes, agents = node_agents(cluster, objects)
    prefill, decode = servers(cluster, nodes, objects)
    assert transfer(prefill, decode) == "tcp"
    assert "2000000" in decode.status("Groups")
    status = json.loads(agents[1].execute(["kvferry", "status", "--json"]))
    assert (status["address"], status["transports"]) == ("10.0.0.2:7500", ["tcp", "quic"])

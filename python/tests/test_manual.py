"""The manual's commands, taken from its pages, do what it says.

test_manual_coverage.py accounts for the commands that are not run here.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import kvferry
from harness import cache, eventually
from manual import ROOT, Node, runs_all, runs_each, slow

VERIFIED = "every byte verified"
COLLECTOR = """
import http.server, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.path, self.rfile.read(int(self.headers["Content-Length"])), flush=True)
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
print("ready", flush=True)
server.serve_forever()
"""


@pytest.fixture
def bare_node():
    if subprocess.run([*Node.UNSHARE, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    with contextlib.ExitStack() as stack:
        yield Node(stack)


@pytest.fixture
def node(bare_node):
    """It has the addresses, the identity and the `deploy` folder that the pages assume."""
    bare_node.add_addresses("10.0.0.1", "10.0.0.2", "10.0.0.5", "10.0.0.9", "10.1.0.1")
    bare_node.run("kvferry certs cluster")
    (bare_node.folder / "deploy").symlink_to(ROOT / "deploy")
    return bare_node


def start_peer(node, ip, flags="--identity cluster"):
    """An agent beside the one on the default socket. Its socket is named after its address."""
    node.start_agent(f"kvferry agent --listen {ip}:7470 --socket {ip} {flags}", socket=ip)


def value_of(flag, command):
    words = shlex.split(command)
    return words[words.index(flag) + 1]


@contextlib.contextmanager
def open_offer(node):
    with kvferry.Client(str(node.folder / "kvferry.sock")) as client:
        pool = client.register(cache(1))
        with pool.offer([0, 1], 32, request_id="chatcmpl-17") as offer:
            yield pool, offer


@runs_all(r"kvferry certs .+")
def test_every_identity_serves_and_a_nodes_own_joins_its_cluster(bare_node, commands):
    node = bare_node
    for command in commands:
        node.run(command)
        checked = node.run(f"kvferry doctor --identity {command.split()[2]}")
        assert re.search(r"^ok +identity", checked, re.MULTILINE)
    (signed,) = (it for it in commands if "--authority" in it)
    own, days = signed.split()[2], int(value_of("--valid-for", signed).removesuffix("d"))
    assert not (node.folder / own / "ca.key").exists()
    certificate = f"openssl x509 -noout -in {own}/tls.crt"
    assert value_of("--name", signed) in node.run(f"{certificate} -subject")
    node.run(f"{certificate} -checkend {(days - 1) * 86400}")
    node.run(f"{certificate} -checkend {(days + 1) * 86400}", status=1)

    node.start_agent(f"kvferry agent --identity {own}")
    start_peer(node, "127.0.0.2", f"--identity {value_of('--authority', signed)}")
    assert VERIFIED in node.run("kvferry doctor --peer 127.0.0.2:7470")


@runs_each(r"kvferry agent .* --transport \S+")
def test_an_agent_pulls_over_the_first_transport_of_its_list(node, command):
    listed = value_of("--transport", command).split(",")
    status = node.start_agent(command)
    assert (status["address"], status["transports"]) == (value_of("--listen", command), listed)
    start_peer(node, "10.0.0.2", "--identity cluster --transport quic,tls,plain")
    assert f"over {listed[0]}, {VERIFIED}" in node.run("kvferry doctor --peer 10.0.0.2:7470")


@runs_each(r"kvferry agent .* --allow-peers \S+")
def test_an_agent_dials_only_the_allowed_networks(node, command):
    node.start_agent(command)
    start_peer(node, "10.0.0.2")
    start_peer(node, "10.1.0.1")
    assert VERIFIED in node.run("kvferry doctor --peer 10.0.0.2:7470")
    assert "--allow-peers" in node.run("kvferry doctor --peer 10.1.0.1:7470", status=1)


@runs_each(r"kvferry agent .* --metrics \S+")
def test_an_agent_serves_its_metrics_and_health(node, command):
    node.start_agent(command)
    get = f"curl -sf http://{value_of('--metrics', command)}"
    assert [node.run(f"{get}/{path}").strip() for path in ["healthz", "readyz"]] == ["ok", "ok"]
    with open_offer(node):
        eventually(lambda: "\nkvferry_open_offers 1\n" in node.run(f"{get}/metrics"))


@runs_each(r"OTEL_\w+=\S+ kvferry agent .*")
def test_an_agent_sends_spans_to_the_collector(node, command):
    ip, port = re.search(r"http://(\S+):(\d+)", command).groups()
    spans = node.folder / "spans"
    spans.touch()
    node.start(f"{shlex.join([sys.executable, '-c', COLLECTOR, ip, port])} >spans")
    eventually(spans.read_text, 60)
    node.env["OTEL_BSP_SCHEDULE_DELAY"] = "50"
    node.start_agent(command)
    with open_offer(node) as (pool, offer):
        pool.pull(offer.ticket, [2, 3]).wait()
    expected = ["/v1/traces", "kvferry.pull", "chatcmpl-17"]
    eventually(lambda: all(it in spans.read_text() for it in expected))


@runs_each(r"kvferry status( --(json|transfers|watch))*")
def test_status_shows_an_open_offer(node, command):
    node.start_agent("kvferry agent --identity cluster")
    with open_offer(node):
        eventually(lambda: json.loads(node.run("kvferry status --json"))["held_blocks"])
        if "--watch" in command:
            said = ""
            for line in node.start(command, stdout=subprocess.PIPE).stdout:
                said += line
                if "B/s" in line:
                    break
            assert "B/s" in said
        else:
            said = node.run(command)
    if "--json" in command:
        assert json.loads(said)["held_blocks"] == 2
    else:
        assert "holding 2 blocks" in said
    assert ("chatcmpl-17" in said) == ("--transfers" in command)


@runs_each(r"kvferry doctor( --identity \S+)?")
def test_doctor_checks_a_node_with_or_without_an_agent(node, command):
    alone = node.run(command)
    assert "no agent answers" in alone
    assert bool(re.search(r"^ok +identity", alone, re.MULTILINE)) == ("--identity" in command)
    node.start_agent("kvferry agent --identity cluster --listen 10.0.0.1:7470")
    assert re.search(r"^ok +agent", node.run(command), re.MULTILINE)


@runs_each(r"kvferry doctor --peer \S+")
def test_doctor_pulls_from_another_node(node, command):
    node.start_agent("kvferry agent --identity cluster --listen 10.0.0.2:7470")
    start_peer(node, "10.0.0.1")
    said = node.run(command.replace("IP:PORT", "10.0.0.1:7470"))
    assert re.search(f"from 10.0.0.1:7470 .* {VERIFIED}", said)


@runs_each(r"kvferry demo")
def test_the_demo_verifies_a_transfer(bare_node, command):
    assert VERIFIED in bare_node.run(command)


@runs_each(r"kvferry topology")
def test_topology_names_the_cpus_that_it_may_use(bare_node, command):
    cpu = max(os.sched_getaffinity(0))
    assert f"may use CPUs {cpu}." in bare_node.run(f"taskset -c {cpu} {command}")


@runs_all(r"kvferry completions bash .*|mkdir -p ~/\S*/completions")
def test_bash_completes_a_subcommand(bare_node, commands):
    bare_node.env["HOME"] = str(bare_node.folder)
    folder = bare_node.folder / ".local/share/bash-completion/completions"
    bare_node.run("\n".join(commands))
    press_tab = (
        "COMP_WORDS=(kvferry doc) COMP_CWORD=1; "
        "$(complete -p kvferry | grep -oP -- '-F \\K\\S+') kvferry doc kvferry"
    )
    assert bare_node.run(f"source {folder}/kvferry; {press_tab}; echo $COMPREPLY") == "doctor\n"


@runs_all(r"install .* (/usr/local/bin|/etc)/.*")
def test_the_installed_unit_has_all_that_its_agent_needs(node, commands):
    # The command may itself be in a folder that is about to be hidden.
    node.run('mkdir bin; cp "$(command -v kvferry)" bin')
    node.env["PATH"] = f"{node.folder}/bin:{node.env['PATH']}"
    node.run("for it in /etc /run /usr/local/bin; do mount -t tmpfs tmpfs $it; done")
    # The namespace has only one user, so that one gets the name.
    node.run("mkdir -p /etc/systemd/system; echo kvferry:x:0:0::/:/bin/sh >/etc/passwd")
    node.run("\n".join(commands))
    assert node.run("stat -c '%U %a' /etc/kvferry/identity/tls.key") == "kvferry 600\n"

    unit = dict(re.findall(r"(\w+)=(.*)", node.run("cat /etc/systemd/system/kvferry.service")))
    node.run(f"mkdir /run/{unit['RuntimeDirectory']}")
    status = node.start_agent(unit["ExecStart"], socket="/run/kvferry/agent.sock")
    assert status["address"] == "10.0.0.1:7470"


@runs_each(r"kvferry bench --namespaces .*--scenario NAME.*")
def test_a_scenario_is_measured_between_namespaces(bare_node, command):
    said = bare_node.run(command.replace("NAME", "latency"))
    assert re.search(r"one-page pull, median +\d", said)


@slow
@runs_each(r"scripts/demo( --memory device)?")
def test_a_real_model_answers_as_it_does_in_one_process(bare_node, command):
    memory = "device" if "device" in command else "host"
    emulator = "scripts/emulate-gpu" if memory == "device" else ""
    said = bare_node.run(f"cd {shlex.quote(str(ROOT))}; {emulator} {command}")
    assert "tokens equal those of a one-process run" in said
    assert ("device rings carried the cache" if memory == "device" else "path, tls)") in said


@slow
@runs_each(r"scripts/emulate-gpu kvferry bench .*")
def test_the_benchmark_verifies_transfers_on_an_emulated_gpu(bare_node, command):
    said = bare_node.run(f"cd {shlex.quote(str(ROOT))}; {command}")
    assert re.search(r"kvferry tcp.* yes", said)
    assert "Device rings carried the cache" in said


@slow
@runs_each(r"kvferry bench --scenario stages")
def test_each_stage_is_measured(bare_node, command):
    said = bare_node.run(command)
    for stage in ["gather", "checksum", "scatter"]:
        assert re.search(rf"{stage}.* \d.*GB/s", said)

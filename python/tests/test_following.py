"""Following one request: in the agents' logs, their status and their spans."""

import contextlib
import http.server
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvferry
from harness import Agent, cache, connect, eventually

# What an API client might choose.
ID = 'evil"\n2030-01-01 ERROR forged \x1b[2J{id} é'
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
BLOCK_BYTES = 2 * 2 * 4 * 16 * 8 * 2


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(["kvferry", "certs", Path(name, "id")], check=True, capture_output=True)
        yield Path(name)


@contextlib.contextmanager
def cluster(folder, *flags, transport="tls", **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with contextlib.ExitStack() as stack:
        agents, logs = [], [folder / "source.log", folder / "sink.log"]
        for log in logs:
            process = {"stderr": stack.enter_context(log.open("w")), "env": inherited | variables}
            agents.append(
                Agent(log.with_suffix(".sock"), folder / "id", transport, *flags, **process)
            )
            stack.callback(agents[-1].kill)
        addresses = [eventually(agent.status, 60)["address"] for agent in agents]
        clients = stack.enter_context(connect(agents))
        prefill, decode = (client.register(cache(1)) for client in clients)
        yield SimpleNamespace(
            agents=agents, logs=logs, addresses=addresses, prefill=prefill, decode=decode
        )


def transfer(nodes, fingerprint=b"", **labels):
    """Only decode is given the labels."""
    refusable = contextlib.suppress(kvferry.FingerprintMismatchError)
    with nodes.prefill.offer([0], 16) as offer, refusable:
        nodes.decode.pull(offer.ticket, [0], fingerprint=fingerprint, **labels).wait()
        offer.wait(10)


def lines(log, words="a transfer has"):
    return [line for line in log.read_text().split("\n")[:-1] if words in line]


@pytest.mark.parametrize("transport", ["tls", "quic", "tcp"])
def test_both_agents_log_a_transfer_under_its_id(folder, transport):
    with cluster(folder, "--log-format=json", "--log-slower-than=0s", transport=transport) as nodes:
        transfer(nodes, request_id=ID, reader="decode")
        for log, side, peer in zip(
            nodes.logs, ["send", "pull"], nodes.addresses[::-1], strict=True
        ):
            (line,) = map(json.loads, eventually(lambda log=log: lines(log)))
            expected = {
                "side": side,
                "request_id": ID,
                "reader": "decode",
                "peer": peer,
                "transport": transport,
            }
            assert line | expected | {"bytes": BLOCK_BYTES, "outcome": "done"} == line
            stages = line["meeting_ms"] + line["waiting_ms"] + line["moving_ms"]
            assert stages > 0
            assert stages == pytest.approx(line["total_ms"], abs=0.01)


def test_only_failed_and_slow_transfers_are_logged_and_an_id_stays_text(folder):
    with cluster(folder, "--log-slower-than=1h") as nodes:
        transfer(nodes, request_id="quick")
        transfer(nodes, b"another prompt", request_id=ID)
        for log in nodes.logs:
            (line,) = eventually(lambda log=log: lines(log))
            assert "outcome=fingerprint_mismatch" in line
            assert r'request_id="evil\"\n2030' in line
            assert "\x1b" not in log.read_text()
            assert "quick" not in log.read_text()
    with cluster(folder) as nodes:
        offer = nodes.prefill.offer([0], 16, ready=False, request_id="slow")
        pull = nodes.decode.pull(offer.ticket, [0])
        with pytest.raises(kvferry.WaitTimedOutError):
            pull.wait(timeout=1.5)
        offer.advance()
        for log in nodes.logs:
            assert "outcome=done" in eventually(lambda log=log: lines(log, 'request_id="slow"'))[0]


def test_a_flood_of_failures_is_counted_and_not_logged(folder):
    with cluster(folder, "--log-format=json") as nodes:
        offer = nodes.prefill.offer([0], 16)
        for pull in [nodes.decode.pull(offer.ticket, [0], 16, b"wrong") for _ in range(1000)]:
            with pytest.raises(kvferry.FingerprintMismatchError):
                pull.wait()
        nodes.agents[1].process.terminate()
        nodes.agents[1].process.wait()
        logged, counts = lines(nodes.logs[1]), lines(nodes.logs[1], "too many transfers")
        assert len(logged) + sum(json.loads(line)["failed"] for line in counts) == 1000
        assert 200 <= len(logged) <= 400


def test_an_id_is_no_metrics_label(folder):
    with cluster(folder, "--metrics=127.0.0.1:0", "--log-format=json") as nodes:
        transfer(nodes, b"wrong", request_id="findme", reader="findme")
        for log in nodes.logs:
            eventually(lambda log=log: lines(log, "findme"))
            address = json.loads(lines(log, "metrics")[0])["address"]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            metrics = opener.open(f"http://{address}/metrics").read()
            assert b"kvferry_" in metrics
            assert b"findme" not in metrics


@pytest.mark.parametrize("transport", ["tls", "quic"])
def test_status_lists_open_transfers_with_their_progress(folder, transport):
    with cluster(folder, transport=transport) as nodes:
        key = kvferry.derive_key(bytes(16), "late")
        ticket = kvferry.ticket(nodes.prefill.address, key)
        early = nodes.decode.pull(ticket, [1], offer_wait=60, request_id="early")
        nodes.prefill.wait_for_pull(key, 20)
        offer = nodes.prefill.offer([0], 16, ready=False, request_id=ID)
        pull = nodes.decode.pull(offer.ticket, [0])
        offer.advance(layers=1)
        pull.wait(layers=1)
        for agent, side in zip(nodes.agents, ["send", "pull"], strict=True):
            listed = agent.status("--transfers")["transfers"]
            fields = ["side", "request_id", "transport", "stage", "bytes", "total_bytes"]
            assert [[row[field] for field in fields] for row in listed] == [
                [side, "early", transport, "meeting", 0, None],
                [side, ID, transport, "moving", BLOCK_BYTES // 2, BLOCK_BYTES],
            ]
            assert listed[0]["age_seconds"] > listed[1]["age_seconds"] > 0
        command = ["kvferry", "status", "--transfers", "--socket", nodes.agents[1].socket]
        table = subprocess.check_output(command, text=True)
        assert "2.0 kB of 4.1 kB" in table
        assert r"\n2030" in table
        assert "\x1b" not in table
        early.cancel()


def test_a_frozen_worker_is_named_and_hides_no_other(folder):
    with cluster(folder) as nodes, nodes.prefill.offer([0], 16, request_id="open"):
        script = "import kvferry, sys, time; c = kvferry.Client(sys.argv[1]); time.sleep(60)"
        agent = nodes.agents[0]
        with subprocess.Popen([sys.executable, "-c", script, agent.socket]) as worker:
            try:
                eventually(lambda: len(agent.status()["worker_details"]) == 2)
                worker.send_signal(signal.SIGSTOP)
                os.waitpid(worker.pid, os.WUNTRACED)
                status = agent.status("--transfers")
            finally:
                worker.kill()
        assert [(row["side"], row["request_id"]) for row in status["transfers"]] == [
            ("offer", "open")
        ]
        assert status["unlisted_workers"] == [worker.pid]


@contextlib.contextmanager
def collector(protocol, identity=None):
    """Yields a port on loopback, and the requests that have come to it."""
    grpc = pytest.importorskip("grpc")
    service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    requests = []

    def take(body, _context=None):
        requests.append(service.ExportTraceServiceRequest.FromString(body))
        return b""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            take(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    files = identity and (identity / "key", identity / "crt")
    if protocol == "grpc":
        name, methods = (
            f"{service.DESCRIPTOR.package}.TraceService",
            {"Export": grpc.unary_unary_rpc_method_handler(take)},
        )
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(name, methods)]
        )
        if files:
            credentials = grpc.ssl_server_credentials([tuple(map(Path.read_bytes, files))])
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port, requests
        finally:
            server.stop(0).wait()
        return
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if files:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*files[::-1])
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_both_agents_spans_go_under_the_callers_trace(folder, protocol, scheme):
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key -out crt -subj /CN=collector"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    command = f"openssl {certificate} {extensions}".split()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    with collector(protocol, folder if scheme == "https" else None) as (port, requests):
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "SSL_CERT_FILE": str(folder / "crt"),
        }
        with cluster(folder, **variables) as nodes:
            transfer(nodes, request_id=ID, traceparent=TRACEPARENT)
            transfer(nodes, request_id="unsampled", traceparent=TRACEPARENT[:-1] + "0")
            transfer(nodes, b"wrong", request_id="failed", traceparent="garbage")

            def spans():
                found = {}
                for resource in (it for request in list(requests) for it in request.resource_spans):
                    assert attributes(resource.resource)["service.name"] == "kvferry"
                    for span in resource.scope_spans[0].spans:
                        found[span.name, attributes(span).get("kvferry.request_id")] = span
                return (
                    ("kvferry.pull", "failed") in found
                    and ("kvferry.send", "failed") in found
                    and found
                )

            found = eventually(spans)
    for name in ["kvferry.pull", "kvferry.send"]:
        good, failed = found[name, ID], found[name, "failed"]
        assert (good.trace_id.hex(), good.parent_span_id.hex()) == (TRACE, PARENT)
        assert attributes(good)["kvferry.bytes"] == BLOCK_BYTES
        assert not good.status.code
        assert good.end_time_unix_nano > good.start_time_unix_nano
        assert not failed.parent_span_id
        assert "fingerprint" in failed.status.message
        assert (name, "unsampled") not in found


def attributes(holder):
    values = {pair.key: pair.value for pair in holder.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


def test_a_collector_that_never_answers_holds_up_neither_transfers_nor_the_exit(folder):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        variables = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "600000"}
        with cluster(folder, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **variables) as nodes:
            for _ in range(50):
                transfer(nodes)
            nodes.agents[1].process.terminate()
            assert nodes.agents[1].process.wait(60) == 0
            assert lines(nodes.logs[1], "the last spans were not exported")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "only otlp"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "give grpc or http/protobuf"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json", "OTEL_SDK_DISABLED": "TRUE"}, None),
    ],
)
def test_an_agent_serves_without_spans_that_it_cannot_export(folder, variables, words):
    with cluster(folder, OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:1", **variables) as nodes:
        transfer(nodes)
        warnings = lines(nodes.logs[0], "no spans are exported")
        assert [words in line for line in warnings] == ([True] if words else [])

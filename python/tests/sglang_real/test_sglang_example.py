"""The example starts everything, and answers."""

import json
import signal
import urllib.request

from sglang_servers import HOME, HTTP, OPTIONS, SMOL, Process

from harness import eventually


def test_the_example_answers_and_stops():
    env = {"PORT": "8000", "DECODE_OPTIONS": "--disaggregation-decode-retraction-backup cpu_tensor"}
    script = HOME.parents[1] / "examples/sglang/serve"
    example = Process("example", [script, SMOL, *OPTIONS.split()], env)
    example.answers = lambda: "Ready." in example.log.read_text()
    try:
        example.wait_until_ready()
        sampling = {"temperature": 0, "max_new_tokens": 4}
        body = json.dumps({"text": "The capital of France is", "sampling_params": sampling})
        request = urllib.request.Request(
            "http://127.0.0.1:8000/generate", body.encode(), {"Content-Type": "application/json"}
        )
        with HTTP.open(request, timeout=200) as response:
            assert json.load(response)["text"].startswith(" Paris")
        example.process.send_signal(signal.SIGTERM)
        eventually(lambda: example.process.poll() is not None, 120)
    finally:
        example.kill()

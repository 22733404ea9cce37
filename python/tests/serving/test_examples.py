"""The example that needs PyTorch, run as a reader would."""

import json
import subprocess
import sys

from servers import MODEL, ROOT

from harness import start_agents


def test_the_transformers_workers_answer_as_one_model_does():
    from transformers import pipeline

    question = "What is the capital of France?"
    worker = [sys.executable, ROOT / "examples/python/workers.py", "--max-tokens=8"]
    with start_agents() as agents:
        prefill, decode = ([*worker, f"--socket={agent.socket}"] for agent in agents)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*prefill, "prefill"], **pipes) as first:
            first.stdin.write(question.encode())
            first.stdin.close()
            answer = json.loads(subprocess.check_output([*decode, "decode"], stdin=first.stdout))
    chat = [{"role": "user", "content": question}]
    reference = pipeline("text-generation", MODEL)(chat, max_new_tokens=8, do_sample=False)
    assert first.returncode == 0
    assert answer["pulled_tokens"] > 30
    assert answer["text"] == reference[0]["generated_text"][-1]["content"]

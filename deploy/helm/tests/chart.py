"""Renders the chart, and finds things in the result and in the manual."""

import functools
import re
import shlex
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[3]
CHART = "deploy/helm/kvferry"
VLLM, SGLANG, RDMA = (f"-f deploy/helm/examples/{it}.yaml" for it in ["vllm", "sglang", "rdma"])
MANUAL = (ROOT / "docs/kubernetes.md").read_text()


def helm(arguments):
    command = ["helm", *shlex.split(arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@functools.cache
def template(arguments):
    done = helm(f"template {arguments}")
    assert done.returncode == 0, done.stderr
    return [it for it in yaml.safe_load_all(done.stdout) if it]


def render(options=""):
    return template(f"kvferry {CHART} {options}")


def pods(objects):
    """Each component's pod template."""
    templates = [it["spec"]["template"] for it in objects if "template" in it["spec"]]
    return {it["metadata"]["labels"]["app.kubernetes.io/component"]: it for it in templates}


def containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


def manual_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def manual_commands(start):
    """What follows `start` in each of the manual's commands that begin with it."""
    lines = "".join(manual_blocks("sh")).replace("\\\n", "").splitlines()
    found = [it.removeprefix(start) for it in lines if it.startswith(start)]
    assert found, f"the manual has no `{start}`"
    return found


def manual_release(name):
    """What the manual's `helm install NAME` installs."""
    (options,) = manual_commands(f"helm install {name} ")
    return template(f"{name} {options}")

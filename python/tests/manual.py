"""Finds the manual's commands, and gives them a node of their own to run on."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import eventually

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^ *```(\w*).*\n((?s:.*?))^ *```", re.MULTILINE)
# A block in any other language is taken for shell commands.
NOT_COMMANDS = {"", "json", "python", "rust", "text", "toml", "yaml"}


class Command(NamedTuple):
    page: str
    text: str
    fenced: bool


def shell_lines(block):
    """Each command of a block, on one line and without its comment."""
    pending = ""
    for line in block.replace("\\\n", " ").splitlines():
        pending += f" {line}"
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue  # A quotation goes on in the next line.
        if words:
            yield " ".join(re.sub(r"\s#\s.*", "", pending).split())
        pending = ""
    assert not pending, f"a quotation is not closed in: {pending}"


def commands_in(page, markdown):
    """Every command in a fenced block, and those of kvferry and `cargo install` in the prose."""
    for language, block in FENCE.findall(markdown):
        if language == "console":
            block = "\n".join(re.findall(r"^ *\$ ((?:.*\\\n)*.*)", block, re.MULTILINE))
        if language not in NOT_COMMANDS:
            yield from (Command(page, text, fenced=True) for text in shell_lines(block))
    for span in FENCE.sub("", markdown).split("`")[1::2]:
        if re.match(r"(kvferry|cargo install)\s", span):
            yield Command(page, " ".join(span.split()), fenced=False)


COMMANDS = [it for page in PAGES for it in commands_in(page.name, page.read_text())]


def find(pattern):
    """The different commands that match as a whole, in the manual's order."""
    found = list(dict.fromkeys(it.text for it in COMMANDS if re.fullmatch(pattern, it.text)))
    assert found, f"the manual has no command like `{pattern}`"
    return found


def runs_each(pattern):
    """Makes a test for each command that matches, and so accounts for it."""
    return pytest.mark.parametrize("command", find(pattern))


def runs_all(pattern):
    """Gives one test all the commands that match, and so accounts for them."""
    return pytest.mark.parametrize("commands", [find(pattern)], ids=["all"])


def slow(test):
    """Such a test runs only on request, after scripts/test has built and downloaded its needs."""
    commands = ", ".join(f"`{it}`" for it in test.pytestmark[0].args[1])
    reason = f"{commands} needs minutes: set KVFERRY_TEST_SLOW=1"
    skip = pytest.mark.skipif(not os.environ.get("KVFERRY_TEST_SLOW"), reason=reason)
    return skip(pytest.mark.timeout(1200)(test))


class Node:
    """A root shell in a temporary folder. Its network and its mounts are its own."""

    UNSHARE = ("unshare", "--map-root-user", "--net", "--mount")

    def __init__(self, stack):
        self.stack = stack
        # A socket's path must be short, and pytest's folders are not.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = re.compile(r"KVFERRY_(?!NIXL_DIR|MODEL_DIR)|OTEL_|RUST_LOG|(?i:.*_proxy)")
        self.env = {name: value for name, value in os.environ.items() if not settings.match(name)}
        self.env["XDG_RUNTIME_DIR"] = self.env["TMPDIR"] = str(self.folder)
        # Once it has printed, the namespaces exist. They last until its input closes.
        holder = [*self.UNSHARE, "sh", "-c", "ip link set lo up && echo ready && exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(holder, **pipes))
        assert holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--mount"]

    def add_addresses(self, *addresses):
        self.run(" && ".join(f"ip address add {it} dev lo" for it in addresses))

    def start(self, command, **process):
        """All that the command starts is killed with the node."""
        shell = ["bash", "-ec", f"cd {shlex.quote(str(self.folder))}; {command}"]
        job = subprocess.Popen(
            [*self.enter, "--preserve-credentials", *shell],
            env=self.env,
            text=True,
            start_new_session=True,
            **process,
        )
        self.stack.enter_context(job)

        @self.stack.callback
        def kill():
            if job.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)

        return job

    def run(self, command, status=0):
        """What the command prints to its standard output."""
        job = self.start(command, stdout=subprocess.PIPE)
        said = job.communicate()[0]
        assert job.returncode == status, f"`{command}` said: {said}"
        return said

    def start_agent(self, command, socket="kvferry.sock"):
        """Returns the agent's status, once it answers on the socket that it should have."""
        agent = self.start(f"exec env {command}")

        def status():
            assert agent.poll() is None, f"`{command}` has exited"
            return self.run(f"kvferry status --json --socket {socket} 2>/dev/null || true")

        return json.loads(eventually(status, 60))

"""Each way to install that the manual gives ends in a command that moves a cache.

They need the network, and build the project, so they run only on request.
"""

import os
import shlex
import subprocess
import sys

import pytest

from manual import ROOT, runs_all, runs_each, slow

VERIFIED = "every byte verified"


@pytest.fixture
def shell(tmp_path):
    """Runs commands in the checkout. What they install goes to a folder that is first on PATH."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"PATH": f"{tmp_path}/bin:{env['PATH']}", "CARGO_INSTALL_ROOT": str(tmp_path)}
    # The builds share their dependencies, and speed is not what is tested.
    env |= {
        "CARGO_TARGET_DIR": str(ROOT / ".cache/installing"),
        "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    }

    def run(command):
        return subprocess.check_output(["bash", "-ec", command], cwd=ROOT, env=env, text=True)

    return run


@slow
@runs_each(r"cargo install .*|pip install (\.|'kvferry @ .*)")
def test_a_build_from_source_passes_the_demo(shell, tmp_path, command):
    # Otherwise cargo would take what the checkout built for what the repository builds.
    shell("cargo clean -q --release -p kvferry-core")
    shell(command.replace("URL", ROOT.as_uri().replace("file://", "file://localhost")))
    installed = shlex.quote(f"{tmp_path}/bin")
    assert VERIFIED in shell(f"{installed}/kvferry demo")
    if command.startswith("pip"):
        where = shell(f"cd /; {installed}/python -c 'import kvferry; print(kvferry.__file__)'")
        assert where.startswith(str(tmp_path))


@slow
@runs_all(r"pip install .* nixl-cu12\S+|export KVFERRY_NIXL_DIR=\S+")
def test_nixl_comes_alone_and_leaves_the_environment_as_it_was(shell, tmp_path, commands):
    before, folder = shell("pip freeze"), tmp_path / "nixl"
    install = "\n".join(commands).replace("/opt/nixl", shlex.quote(str(folder)))
    assert f"loads from {folder}" in shell(f"{install}\nkvferry doctor --socket {folder}/none")
    assert [it.name.split("-")[0] for it in folder.glob("*.dist-info")] == ["nixl_cu12"]
    assert shell("pip freeze") == before

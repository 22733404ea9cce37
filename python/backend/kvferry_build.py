"""maturin's build backend, with the `kvferry` command added to the wheel.

maturin builds an extension or an executable, not both. The agent cannot live in the extension,
because its libraries would then be loaded into every worker.
"""

import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maturin

_SCRIPTS = Path(__file__).parent / "data" / "scripts"


def _build_command() -> None:
    if shutil.which("cargo") is None:
        raise SystemExit("building kvferry needs Rust (https://rustup.rs): cargo is not on PATH")
    # With the whole workspace's features, a checkout's earlier build is reused.
    build = ["cargo", "build", "--release", "--locked", "--workspace", "--bin=kvferry"]
    cargo = subprocess.run(
        [*build, "--message-format=json-render-diagnostics"], stdout=subprocess.PIPE, check=False
    )
    if cargo.returncode:
        raise SystemExit(
            "the kvferry command did not build. On Debian and Ubuntu it needs: "
            "apt-get install g++ pkg-config libclang-dev libhwloc-dev libudev-dev"
        )
    built = (json.loads(line).get("executable") for line in cargo.stdout.splitlines())
    shutil.copy(next(filter(None, built)), _SCRIPTS / "kvferry")


def _hook(hook: Callable[..., Any], *, command: bool = False) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        _SCRIPTS.mkdir(parents=True, exist_ok=True)
        try:
            if command:
                _build_command()
            return hook(*args, **kwargs)
        finally:
            shutil.rmtree(_SCRIPTS.parent)

    return run


build_wheel = _hook(maturin.build_wheel, command=True)
build_editable = _hook(maturin.build_editable, command=True)
build_sdist = _hook(maturin.build_sdist)
prepare_metadata_for_build_wheel = _hook(maturin.prepare_metadata_for_build_wheel)

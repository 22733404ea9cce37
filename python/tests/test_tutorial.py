"""The tutorial works as it is written."""

import subprocess
import sys
import tempfile
from pathlib import Path

from manual import FENCE

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


def blocks(language):
    return [block for its_language, block in FENCE.findall(TUTORIAL) if its_language == language]


def test_the_tutorial_prints_what_it_shows():
    with tempfile.TemporaryDirectory() as folder:
        for name, code in zip(["prefill.py", "decode.py"], blocks("python"), strict=True):
            Path(folder, name).write_text(code)
        start = f'set -e; trap "kill %1 %2; wait" EXIT; python() {{ {sys.executable} "$@"; }}\n'
        said = subprocess.check_output(
            ["bash", "-c", start + "".join(blocks("sh"))], cwd=folder, text=True
        )
    assert blocks("text")[0] in said
    assert "81.9 kB received" in said

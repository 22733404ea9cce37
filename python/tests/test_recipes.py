"""The recipes run, and the manual shows them as they are."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from manual import FENCE

ROOT = Path(__file__).parents[2]
RECIPES = sorted(
    set((ROOT / "examples/python/recipes").glob("*.py"))
    - {ROOT / "examples/python/recipes/cluster.py"}
)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_runs_and_frees_its_blocks(recipe):
    assert subprocess.check_output([sys.executable, recipe], text=True).endswith("was released\n")


def test_the_manual_shows_each_recipe():
    manual = (ROOT / "docs/recipes.md").read_text()
    shown = [block for language, block in FENCE.findall(manual) if language == "python"]
    assert len(shown) == len(RECIPES) == 5
    # Lines wrap at other places when they are not indented.
    programs = [ast.unparse(ast.parse(recipe.read_text())) for recipe in RECIPES]
    for code in shown:
        indented = textwrap.indent(ast.unparse(ast.parse(code)), "    ")
        assert any(indented in program for program in programs), code

"""Each fenced command of the manual is run by a test, or reported as skipped with what it needs."""

import re

import pytest

import test_manual
import test_manual_installing
from manual import COMMANDS, ROOT, commands_in, find

# The page, its commands, the file that runs them, and the code in that file which does so.
RUN_ELSEWHERE = [
    (
        "README.md",
        r"scp -r cluster \S+|kvferry agent --identity cluster --listen \S+ &",
        "integration/tests/operator/manual.rs",
        'blocks(section(&readme, "Two nodes"))',
    ),
    ("README.md", r"scripts/test", ".ci/run", "step scripts/test\n"),
    (
        "architecture.md",
        r"scripts/emulate-gpu cargo test --release --workspace --tests -- --ignored gpu",
        "scripts/test",
        'scripts/emulate-gpu "${cargo_test[@]}" "${gpu_tests[@]}"',
    ),
    (
        "kubernetes.md",
        r"helm template .*",
        "deploy/helm/tests/test_rendering.py",
        'manual_commands("helm template ")',
    ),
    (
        "planning.md",
        r"kvferry plan llama-70b .*",
        "python/tests/test_storage_and_plan.py",
        'blocks["console"].removeprefix("$ ")',
    ),
    (
        "recipes.md",
        r"python examples/python/recipes/\w+\.py",
        "python/tests/test_recipes.py",
        '"examples/python/recipes").glob("*.py")',
    ),
    ("tutorial.md", r".*", "python/tests/test_tutorial.py", '"".join(blocks("sh"))'),
]

# What is needed, and the commands that need it.
NOT_RUN = {
    "a GPU": r"scripts/gpu-check|kvferry bench --memory device --json",
    "two hosts with RDMA cards": r"scripts/test-rdma --hosts \S+",
    "a long build and two QEMU guests": r"scripts/test-rdma( \w+::)?",
    "a long build": (
        r"(scripts/emulate-gpu )?cargo test .*|sim\(\) \{ cargo test .*|(KVFERRY_SIM_\S+ )*sim"
        r"|scripts/(build-wheel|gpu-check --bundle) \S+|scripts/test-mutations"
    ),
    "a wheel (scripts/test-wheel installs one)": r"pip install dist/\S+",
    "a machine whose settings may be changed": (
        r"sudo apt-get install .*|echo \d+ \| sudo tee /sys/\S+/nr_hugepages"
    ),
    "systemd": r"systemctl .*",
    "Docker and a registry": r"docker (build|push) .*",
    "a Kubernetes cluster (scripts/test-chart runs the chart's pods without one)": (
        r"kubectl .*|helm (install|upgrade) .*|curl localhost:8000/.*"
    ),
    "vLLM (scripts/test-vllm starts such servers)": (
        r"vllm serve .*|vllm-router .*|python -m dynamo\.vllm .*"
    ),
    "SGLang (scripts/test-sglang starts such servers)": r"python -m sglang(_router)?\.launch_.*",
}


def run_by_test_manual():
    """The commands that those files' tests take as parameters."""
    for test in [*vars(test_manual).values(), *vars(test_manual_installing).values()]:
        for mark in getattr(test, "pytestmark", []):
            if mark.name == "parametrize":
                name, values = mark.args
                yield from values[0] if name == "commands" else values


RUN_HERE = set(run_by_test_manual())


def is_run(command):
    return command.text in RUN_HERE or any(
        page == command.page and re.fullmatch(pattern, command.text)
        for page, pattern, _, _ in RUN_ELSEWHERE
    )


RUN = {it.text for it in COMMANDS if is_run(it)}
SKIPPED = {it: need for need, pattern in NOT_RUN.items() for it in find(pattern) if it not in RUN}


def unaccounted(commands):
    return [it.text for it in commands if it.fenced and not is_run(it) and it.text not in SKIPPED]


def test_every_fenced_command_is_accounted_for():
    assert not unaccounted(COMMANDS), "run these in test_manual.py, or add them to a table above"


def test_a_new_command_is_noticed_in_any_kind_of_block():
    page = (
        "```sh\nkvferry demo  # it's run\nkvferry demo \\\n  --new\n```\n"
        "1. In a list:\n   ```bash\n   new 'two\n   lines'\n   ```\n"
        "```console\n$ scripts/new\nits output\n```\n"
    )
    found = unaccounted(commands_in("new.md", page))
    assert found == ["kvferry demo --new", "new 'two lines'", "scripts/new"]


@pytest.mark.parametrize("row", RUN_ELSEWHERE, ids=lambda row: row[2])
def test_a_file_still_runs_the_commands_that_are_left_to_it(row):
    page, pattern, file, code = row
    assert any(it.page == page and re.fullmatch(pattern, it.text) for it in COMMANDS)
    assert code in (ROOT / file).read_text()


def test_the_files_that_commands_name_exist():
    path = re.compile(r"(?<![\w/])(?:deploy|examples|scripts)/[\w./-]+")
    named = {name for it in COMMANDS for name in path.findall(it.text)}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


@pytest.mark.parametrize("command", SKIPPED)
def test_a_command_that_is_not_run(command):
    pytest.skip(f"`{command}` needs {SKIPPED[command]}")

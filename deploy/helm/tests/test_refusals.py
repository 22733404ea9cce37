"""A bad value is refused, by its name."""

import json
import re
import shlex

import pytest
import yaml

from chart import CHART, ROOT, VLLM, helm

DEFAULTS = yaml.safe_load((ROOT / CHART / "values.yaml").read_text())
MOUNT = json.dumps({"name": "models", "mountPath": "/models"})


def refusal(options):
    done = helm(f"template kvferry {CHART} {options}")
    assert done.returncode != 0, f"{options} was accepted"
    # Helm 4 writes a key's path with slashes, and Helm 3 with dots.
    return done.stderr.replace("/", ".")


def assert_all_named(values, tmp_path):
    """The schema reports every fault at once, so one run can try many."""
    tree = {}
    for key, value in values.items():
        *sections, last = key.split(".")
        section = tree
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = value
    (tmp_path / "values.json").write_text(json.dumps(tree))
    said = refusal(f"-f {tmp_path}/values.json")
    assert [key for key in values if not re.search(rf"{re.escape(key)}\b", said)] == []


def settings(section=DEFAULTS, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict) and value and key != "resources":
            yield from settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def test_every_setting_refuses_another_type(tmp_path):
    assert_all_named({key: 1.5 for key, _ in settings()}, tmp_path)


def test_values_out_of_range_are_refused(tmp_path):
    values = {
        "mode": "daemonset",
        "socketGroup": 0,
        "identity.secretName": "My_Secret",
        "agent.image": "",
        "agent.transport": ["auto", "tls"],
        "agent.interface": "eth0\n- --transport=tcp",
        "agent.port": 70000,
        "agent.metricsPort": 80,
        "agent.allowPeers": [],
        "agent.drainSeconds": "30s",
        "agent.logFormat": "JSON",
        "agent.env": [{"name": "KVFERRY_CONNECTIONS", "value": 4}],
        "agent.resources.requests.memory": "4GB",
        "agent.tolerations": [{"operator": "exists"}],
        "gpu.access": "cdi",
        "gpu.shareNamespaces": "false",
        "rdma.resources": {"rdma/ib": 0},
        "serving.engine": "vLLM",
        "serving.image": "an image",
        "serving.model": "--help",
        "serving.user": 0,
        "serving.prefill.replicas": 0,
        "serving.decode.gpus": -1,
        "serving.router.args": ["--policy", 1],
        "serving.volumeMounts": [{"name": "models"}],
    }
    assert_all_named(values, tmp_path)


def test_an_unknown_key_is_refused_in_every_section():
    sections = sorted({key.removesuffix(key.split(".")[-1]) for key, _ in settings()})
    typos = {f"typo{chr(ord('A') + n)}": it for n, it in enumerate(sections)}
    said = refusal("--set " + ",".join(f"{section}{key}=1" for key, section in typos.items()))
    assert len(typos) > 5
    assert [section for key, section in typos.items() if key not in said] == []


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--set agent.allowPeers={10.0.0.0/33}", "agent.allowPeers"),
        ("--set agent.allowPeers={10.0.0.256}", "agent.allowPeers"),
        ("--set agent.allowPeers={fd00::1::/64}", "agent.allowPeers"),
        ("--set agent.allowPeers={1:2:3:4::5:6:7:8}", "agent.allowPeers"),
        ("--set agent.transport={rdma,tcp},rdma.resources.rdma/ib=1", "agent.transport"),
        ("--set agent.transport=rdma", "rdma.resources"),
        ("--set rdma.resources.mlx5_0=1", "rdma.resources"),
        ("--set agent.port=9470", "agent.metricsPort"),
        ("--set agent.port=null", "port"),
        ("--set agent.env[0].name=KVFERRY_TRANSPORT", "agent.transport"),
        ("--set serving.env[0].name=KVFERRY_SOCKET", "serving.env"),
        ("--set gpu.access=none,gpu.shareNamespaces=true", "gpu.shareNamespaces"),
        ("--set mode=sidecar", "serving.engine"),
        ("--set serving.model=m", "serving.engine"),
        ("--set serving.engine=vllm,serving.model=m", "serving.image"),
        ("--set serving.engine=vllm,serving.image=i", "serving.model"),
        (f"{VLLM} --set mode=sidecar,agent.port=8000", "agent.port"),
        (f"{VLLM} --set mode=sidecar,serving.user=65532", "agent.sidecarUser"),
        (f"{VLLM} --set mode=sidecar --kube-version 1.28.0", "mode=sidecar"),
        (f"{VLLM} --set mode=existing,identity.certManager=true", "identity.certManager"),
        (f"{VLLM} --set serving.volumes[0].name=server-home", "serving.volumes"),
        ("--set-json " + shlex.quote(f"serving.volumeMounts=[{MOUNT}]"), "serving.volumeMounts"),
    ],
)
def test_values_that_cannot_work_are_refused(options, name):
    assert name in refusal(options)

"""What the chart renders is valid, and says what the manual says."""

import json
import re
import shlex

import kubernetes_validate
import pytest
import yaml

from chart import (
    CHART,
    MANUAL,
    RDMA,
    ROOT,
    SGLANG,
    VLLM,
    containers,
    helm,
    manual_commands,
    manual_release,
    pods,
    render,
    template,
)

SIDECAR = "--set mode=sidecar"
EXTRAS = (
    "--set imagePullSecrets[0].name=registry,agent.priorityClassName=high,agent.nodeSelector.a=b "
    "--set agent.env[0].name=KVFERRY_SILENCE,agent.env[0].value=5s,serving.nodeSelector.c=d "
    "--set serving.volumes[0].name=m,serving.volumes[0].persistentVolumeClaim.claimName=m "
    "--set serving.volumeMounts[0].name=m,serving.volumeMounts[0].mountPath=/m "
    "--set agent.resources.limits.memory=8Gi --set-json socketGroup=2000000000"
)
SHARING_SIDECAR = f"{SGLANG} {SIDECAR} {RDMA} --set gpu.access=runtimeClass"
FORMS = ["", f"{VLLM} {RDMA} {EXTRAS}", SHARING_SIDECAR]


def validate(objects):
    assert objects
    for it in objects:
        kubernetes_validate.validate(it, "1.29", strict=True)
    for pod in pods(objects).values():
        mounted = {m["name"] for it in containers(pod) for m in it.get("volumeMounts", [])}
        assert mounted == {it["name"] for it in pod["spec"].get("volumes", [])}


@pytest.mark.parametrize("options", FORMS, ids=["default", "node", "sidecar"])
def test_each_form_passes_helms_lint_and_kubernetes_schemas(options):
    linted = helm(f"lint --strict {CHART} {options}")
    assert linted.returncode == 0, linted.stdout
    validate(render(options))


def test_the_manuals_helm_commands_render_valid_objects():
    installs = dict(it.split(" ", 1) for it in manual_commands("helm install "))
    upgrades = [it.split(" ", 1) for it in manual_commands("helm upgrade ")]
    for arguments in [
        *(f"{name} {options}" for name, options in installs.items()),
        *(f"{name} {installs[name]} {it.split('--reuse-values')[1]}" for name, it in upgrades),
        *manual_commands("helm template "),
    ]:
        validate(template(arguments))
    objects = [it for name in installs for it in manual_release(name)]
    named = set(re.findall(r"(?:daemonset|service)/[\w-]+", MANUAL))
    assert named
    assert named <= {f"{it['kind'].lower()}/{it['metadata']['name']}" for it in objects}


@pytest.mark.parametrize("release", ["vllm", "sglang"])
def test_the_router_is_given_every_servers_name(release):
    objects = manual_release(release)
    headless = {it["metadata"]["name"]: it["spec"] for it in objects if "clusterIP" in it["spec"]}
    command = shlex.join(pods(objects)["router"]["spec"]["containers"][0]["command"])
    expected = []
    for it in (it for it in objects if it["kind"] == "StatefulSet"):
        name, spec = it["metadata"]["name"], it["spec"]
        service, labels = spec["serviceName"], spec["template"]["metadata"]["labels"]
        assert headless[service]["selector"] == labels
        role = labels["app.kubernetes.io/component"]
        expected += [f"--{role} http://{name}-{n}.{service}:8000" for n in range(spec["replicas"])]
    assert len(expected) >= 2
    assert sorted(re.findall(r"--\w+ http\S+", command)) == sorted(expected)


def test_pods_with_sidecars_ask_for_nothing_that_restricted_pod_security_forbids():
    for pod in pods(manual_release("sglang")).values():
        spec = pod["spec"]
        assert not re.search(r'"host[A-Z]\w*"|"privileged"', json.dumps(spec))
        assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        for context in (it["securityContext"] for it in containers(pod)):
            assert context["runAsNonRoot"]
            assert context["runAsUser"] > 0
            assert context["allowPrivilegeEscalation"] is False
            assert context["capabilities"] == {"drop": ["ALL"]}


RUNTIME = ("nvidia", "all", None)
NRI = (None, None, "management.nvidia.com/gpu=all")


@pytest.mark.parametrize(
    ("options", "component", "expected"),
    [
        ("", "agent", RUNTIME),
        ("--set gpu.access=nri", "agent", NRI),
        ("--set gpu.access=none", "agent", (None, None, None)),
        (f"{VLLM} {SIDECAR}", "decode", (None, None, None)),
        (f"{VLLM} {SIDECAR} --set gpu.access=nri", "decode", NRI),
        (SHARING_SIDECAR, "decode", RUNTIME),
    ],
)
def test_an_agent_sees_gpus_as_the_gpu_operator_prescribes(options, component, expected):
    pod = pods(render(options))[component]
    agent = containers(pod)[0]
    assert expected == (
        pod["spec"].get("runtimeClassName"),
        {it["name"]: it.get("value") for it in agent["env"]}.get("NVIDIA_VISIBLE_DEVICES"),
        pod["metadata"]["annotations"].get(f"nvidia.cdi.k8s.io/container.{agent['name']}"),
    )
    assert ("nodeSelector" in pod["spec"]) == (component == "agent" and any(expected))


def test_cards_go_to_the_agent_and_gpus_to_the_servers():
    node, cards = pods(render(FORMS[1])), {"rdma/hca_shared_devices_a": 1}
    assert containers(node["agent"])[0]["resources"]["limits"] == {**cards, "memory": "8Gi"}
    sidecars = pods(render(SHARING_SIDECAR))
    for role, gpus in [("prefill", 1), ("decode", 2)]:
        limits = [it["resources"]["limits"] for it in containers(sidecars[role])]
        assert limits == [cards, {"nvidia.com/gpu": gpus}]


def test_agents_and_servers_that_share_namespaces_have_the_same_dev_shm():
    def shm(pod):
        mounts = (it["volumeMounts"] for it in containers(pod))
        return [{m["mountPath"]: m["name"] for m in it}.get("/dev/shm") for it in mounts]

    for pod in (pods(render(FORMS[1]))[it] for it in ["agent", "prefill", "decode"]):
        assert (pod["spec"]["hostPID"], pod["spec"]["hostIPC"], shm(pod)) == (True, True, [None])
    pod = pods(render(SHARING_SIDECAR))["decode"]
    assert (pod["spec"]["shareProcessNamespace"], shm(pod)) == (True, ["kvferry-shm"] * 2)


def test_the_charts_certificates_are_those_of_the_plain_manifest():
    rendered = [it for it in render("--set identity.certManager=true") if it["kind"] != "DaemonSet"]
    plain = yaml.safe_load_all((ROOT / "deploy/kubernetes/identity.yaml").read_text())
    assert sorted(json.dumps(it, sort_keys=True) for it in rendered) == sorted(
        json.dumps(it, sort_keys=True) for it in plain
    )


@pytest.mark.parametrize("example", [VLLM, SGLANG])
def test_odd_names_and_text_stay_what_they_are(example):
    model, args = "/m/a: b #'c' \"{{d}}\"", ["- x\ny: z", "true", ""]
    values = [f"serving.model={json.dumps(model)}", f"serving.decode.args={json.dumps(args)}"]
    options = " ".join(f"--set-json {shlex.quote(it)}" for it in values)
    objects = template(f"1.{'x' * 51} {CHART} {example} {options}")
    command = pods(objects)["decode"]["spec"]["containers"][0]["command"]
    assert model in command or f"--model-path={model}" in command
    assert command[-3:] == args
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,51}", it["metadata"]["name"]) for it in objects)


def test_the_chart_has_the_workspaces_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    assert yaml.safe_load((ROOT / CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert containers(pods(render())["agent"])[0]["image"] == f"kvferry:{version}"

"""Does a kubelet's job for rendered pods, with Linux namespaces and bubblewrap.

A container gets its spec's arguments, variables, user, groups, capabilities, mounts and namespaces.
Its image is this machine's /usr with the build on top. Resources, devices and seccomp are left out.
"""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from chart import ROOT

IMAGE = (ROOT / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", IMAGE, re.MULTILINE)[1])
IMAGE_ENV = dict(re.findall(r"^(?:ENV| +) (\w+)=(\S+)", IMAGE, re.MULTILINE))
NUMBERS = itertools.count(1)


def ip(commands, *options):
    subprocess.run(["ip", *options, "-batch", "-"], input=commands, text=True, check=True)


@dataclass
class Host:
    """A node or a pod: a network namespace with an address, and a folder for its volumes."""

    name: str
    address: str
    folder: Path


class Cluster:
    def __init__(self, folder, secrets):
        self.folder, self.secrets = folder, secrets
        self.subnet = next(NUMBERS)
        self.hosts, self.containers = [], []
        self.ipv6 = False
        ip(f"link add net{self.subnet} up type bridge")
        self.image = folder / "image"
        shutil.copytree(ROOT / "python/kvferry", self.image / "kvferry")
        shutil.copy(Path(__file__).with_name("worker.py"), self.image)
        subprocess.run(["chmod", "-R", "a+rX", self.image], check=True)

    def add_host(self, address=None):
        name, last = f"host{next(NUMBERS)}", 100 + len(self.hosts)
        address = address or (f"fd00::{last}" if self.ipv6 else f"10.0.0.{last}")
        ip(
            f"netns add {name}\n"
            f"link add {name} up master net{self.subnet} type veth peer eth0 netns {name}"
        )
        prefix = "64 nodad" if self.ipv6 else "24"
        ip(f"link set lo up\nlink set eth0 up\naddress add {address}/{prefix} dev eth0", "-n", name)
        self.hosts.append(Host(name, address, self.folder / name))
        return self.hosts[-1]

    def close(self):
        for container in self.containers:
            if container.process.poll() is None:
                os.killpg(container.process.pid, signal.SIGKILL)
            container.process.communicate()
            print(container.spec["name"], "said:", container.log.read_text(), sep="\n")


class Pod:
    """Its sidecars are running, and have passed their probes, when this returns."""

    def __init__(self, cluster, node, template):
        self.cluster, self.node, self.spec = cluster, node, template["spec"]
        self.host = node if self.spec.get("hostNetwork") else cluster.add_host()
        self.context = self.spec.get("securityContext", {})
        self.volumes = {it["name"]: self._volume(it) for it in self.spec["volumes"]}
        self.sidecars = [Container(self, it) for it in self.spec.get("initContainers", [])]
        for sidecar in self.sidecars:
            assert sidecar.spec["restartPolicy"] == "Always"
            sidecar.wait_for_probes()

    def start(self, command=None):
        (spec,) = self.spec["containers"]
        return Container(self, spec, command)

    def _volume(self, volume):
        if "hostPath" in volume:
            assert volume["hostPath"]["type"] == "DirectoryOrCreate"
            folder = self.node.folder / volume["hostPath"]["path"].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)
            return folder
        folder = Path(tempfile.mkdtemp(dir=self.cluster.folder))
        group = self.context.get("fsGroup", 0)
        os.chown(folder, 0, group)
        folder.chmod(0o2777 if group else 0o777)
        if secret := volume.get("secret"):
            for file in self.cluster.secrets[secret["secretName"]]:
                copy = shutil.copyfile(file, folder / file.name)
                copy.chmod(secret["defaultMode"] | (0o440 if group else 0))
        return folder


class Container:
    def __init__(self, pod, spec, command=None):
        self.pod, self.spec = pod, spec
        self.context = {**pod.context, **spec.get("securityContext", {})}
        fields = {"status.hostIP": pod.node.address, "status.podIP": pod.host.address}
        self.env = {"PATH": "/opt/bin:/usr/bin", "PYTHONPATH": "/opt/image"}
        self.env |= {} if command else IMAGE_ENV
        for it in spec["env"]:
            if field := it.get("valueFrom", {}).get("fieldRef"):
                self.env[it["name"]] = fields[field["fieldPath"]]
            elif "value" in it:
                self.env[it["name"]] = it["value"]
        command = command or ENTRYPOINT + spec["args"]
        command = [re.sub(r"\$\((\w+)\)", lambda it: self.env[it[1]], word) for word in command]
        self.log = pod.cluster.folder / f"log{next(NUMBERS)}"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._sandbox(), *self._as_user(), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                text=True,
            )
        pod.cluster.containers.append(self)

    def _sandbox(self):
        pod = self.pod
        words = ["ip", "netns", "exec", pod.host.name, "bwrap", "--cap-add", "ALL"]
        words += ["--dev", "/dev", "--proc", "/proc", "--dir", "/tmp"]
        if not (pod.spec.get("hostPID") or pod.spec.get("shareProcessNamespace")):
            words += ["--unshare-pid", "--as-pid-1", "--unshare-ipc"]
        for path in ["/usr", "/lib", "/lib64", "/sys", "/etc/ld.so.cache"]:
            words += ["--ro-bind-try", path, path]
        mounts = [
            (shutil.which("kvferry"), "/opt/bin/kvferry", True),
            (os.environ["KVFERRY_NIXL_DIR"], IMAGE_ENV["KVFERRY_NIXL_DIR"], True),
            (pod.cluster.image, "/opt/image", True),
        ]
        for it in self.spec["volumeMounts"]:
            mounts.append((pod.volumes[it["name"]], it["mountPath"], it.get("readOnly")))
        words += ["--chmod", "0755", "/etc"]
        for source, target, read_only in mounts:
            words += ["--dir", Path(target).parent]
            words += ["--ro-bind" if read_only else "--bind", source, target]
        if self.context.get("readOnlyRootFilesystem"):
            words += ["--remount-ro", "/"]
        return [*words, "--chdir", "/"]

    def _as_user(self):
        context = self.context
        group = context.get("runAsGroup", 0)
        groups = {group, context.get("fsGroup", group), *context.get("supplementalGroups", [])}
        assert context["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{it.lower()}" for it in context["capabilities"].get("add", []))
        return [
            *["prlimit", "--memlock=65536", "setpriv", "--no-new-privs", "--inh-caps=-all"],
            *[f"--reuid={context['runAsUser']}", f"--regid={group}", f"--bounding-set=-all{added}"],
            f"--groups={','.join(map(str, groups))}",
            *["env", "-i", *(f"{name}={value}" for name, value in self.env.items())],
        ]

    @property
    def pid(self):
        parent = self.process.pid
        return int(Path(f"/proc/{parent}/task/{parent}/children").read_text())

    def status(self, field):
        """The words of a line of /proc/PID/status."""
        text = Path(f"/proc/{self.pid}/status").read_text()
        return re.search(rf"^{field}:(.*)", text, re.MULTILINE)[1].split()

    def execute(self, command):
        """As `kubectl exec` does."""
        enter = ["nsenter", f"--target={self.pid}", "--all", "--root", "--wd"]
        done = subprocess.run([*enter, *self._as_user(), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.answer()

    def answer(self):
        return self.process.stdout.readline().strip()

    def wait_for_probes(self):
        host = self.pod.host
        address = f"[{host.address}]" if ":" in host.address else host.address
        ports = {it["name"]: it["containerPort"] for it in self.spec["ports"]}
        curl = ["ip", "netns", "exec", self.pod.node.name, "curl", "-sfg", "--noproxy", "*"]
        for probe in (self.spec[f"{it}Probe"] for it in ["startup", "liveness", "readiness"]):
            url = f"http://{address}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
            while subprocess.run([*curl, url], stdout=subprocess.DEVNULL).returncode:
                assert self.process.poll() is None, self.log.read_text()
                time.sleep(0.05)

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)
        return self.process.wait(self.pod.spec["terminationGracePeriodSeconds"])

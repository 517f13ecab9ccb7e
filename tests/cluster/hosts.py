"""A login machine and two hosts, as namespaces on a private network, each host with its own sshd."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from megadeep.runtime.processes import command_of
from tests.commands import wait_until

ADDRESSES = {"login": "10.77.0.1", "alpha": "10.77.0.2", "beta": "10.77.0.3"}
SCRIPT = Path(__file__).parents[2] / "launch/hostfile.sh"


def sh(*words):
    subprocess.run([str(word) for word in words], check=True, capture_output=True, text=True)


def namespace(name):
    return f"megadeep-{os.getpid()}-{name}"


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=f"{os.defpath}:/usr/sbin:/sbin")]:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("needs the right to create namespaces")


@dataclass
class Cluster:
    folder: Path
    machines: dict = field(default_factory=dict)  # each one's `unshare` process

    @property
    def environment(self):
        return {
            "PDSH_SSH_ARGS_APPEND": f"-F {self.folder}/ssh_config -o ServerAliveInterval=1",
            "GLOO_SOCKET_IFNAME": "eth0",  # Ranks cannot meet unless the script forwards it.
            "DS_ACCELERATOR": "cpu",
        }

    def on(self, name, *words):
        """A command line that runs on that machine, in the current folder."""
        first = psutil.Process(self.machines[name].pid).children()[0].pid
        return ["nsenter", f"--target={first}", "--net", "--uts", "--mount", "--pid", "--wd=.", *words]

    def launch(self, slots, *words, machine="login"):
        hostfile = self.folder / "hostfile"
        lines = [f"{host} slots={count}  # a comment\r\n" for host, count in slots.items()]
        hostfile.write_text("\ufeff" + "".join(lines))
        return self.on(machine, SCRIPT, hostfile, *words)

    def programs(self, name):
        """The live Python processes on a host."""
        family = psutil.Process(self.machines[name].pid).children(recursive=True)
        return [member for member in family if "python" in "".join(command_of(member)[:1])]

    def power_off(self, name):
        """The cable goes first, so that no connection is closed politely."""
        sh("ip", "-n", namespace(name), "link", "set", "eth0", "down")
        self.machines[name].kill()

    def _boot(self, name):
        steps = [
            f"hostname {name}",
            f"mount --bind {self.folder}/hosts /etc/hosts",
            "mount -t tmpfs none /run",
            "mkdir /run/sshd",
            f"mount -t tmpfs none {self.folder}/local",
            f"exec /usr/sbin/sshd -D -f {self.folder}/sshd_config -E {self.folder}/{name}.log",
        ]
        isolated = ["unshare", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        command = ["ip", "netns", "exec", namespace(name), *isolated, "sh", "-ec", "; ".join(steps)]
        self.machines[name], log = subprocess.Popen(command), self.folder / f"{name}.log"
        wait_until(lambda: log.exists() and "listening" in log.read_text(), self.machines[name], 30)


@contextmanager
def cluster_in(folder):
    """`folder/local` is a disk of its own on each machine."""
    require("ip", "sshd", "ssh", "pdsh", "nsenter")
    _write_settings(folder)
    cluster = Cluster(folder)
    with ExitStack() as cleanup:
        for name in ADDRESSES:
            sh("ip", "netns", "add", namespace(name))
            cleanup.callback(sh, "ip", "netns", "delete", namespace(name))
        _wire()
        cleanup.callback(lambda: [(machine.kill(), machine.wait()) for machine in cluster.machines.values()])
        for name in ADDRESSES:
            cluster._boot(name)
        yield cluster


def _wire():
    on_login = ("ip", "-n", namespace("login"), "link")
    sh(*on_login, "add", "eth0", "type", "bridge")
    for name, address in ADDRESSES.items():
        if name != "login":
            sh(*on_login, "add", f"to-{name}", "type", "veth", "peer", "eth0", "netns", namespace(name))
            sh(*on_login, "set", f"to-{name}", "master", "eth0", "up")
        sh("ip", "-n", namespace(name), "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            sh("ip", "-n", namespace(name), "link", "set", device, "up")


def _write_settings(folder):
    (folder / "local").mkdir()
    for key in ("host_key", "user_key"):
        sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    (folder / "known_hosts").write_text(f"alpha,beta {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\n"
    )
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nPidFile none\n"
        "PasswordAuthentication no\nPermitRootLogin prohibit-password\n"
    )

"""Two hosts and a login node in network namespaces of our own, with a real sshd or a real Slurm."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid

import pytest

ADDRESSES = {"login": "10.77.0.1", "alpha": "10.77.0.2", "beta": "10.77.0.3"}
NODES = ["alpha", "beta"]
_PATH = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin:/sbin"
_NOT_INHERITED = ("GLOO_", "SLURM_", "SBATCH_", "SSH_")
# Each host has a name, a hosts file and a /run of its own. The mounts end with the command.
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs none /run && mkdir /run/sshd && shift 2'


def require(*programs):
    if missing := [program for program in programs if shutil.which(program, path=_PATH) is None]:
        pytest.skip(f"needs {', '.join(missing)}")


def wait_for(condition, seconds, explain=str):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


class Network:
    def __init__(self, folder):
        self.folder, self._prefix, self._made, self._children = folder, f"llmft-{uuid.uuid4().hex[:6]}", [], []
        self.variables = {"PATH": _PATH, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def open(self):
        require("ip", "unshare", "mount", "hostname")
        hosts = [f"{address} {name}\n" for name, address in ({"localhost": "127.0.0.1"} | ADDRESSES).items()]
        (self.folder / "hosts").write_text("".join(hosts))
        try:
            for host in ADDRESSES:
                self._ip("netns", "add", self._space(host))
                self._made.append(host)
                self.ip(host, "link set lo up")
            self.ip("login", "link add eth0 type bridge")
            for node in NODES:
                self.ip("login", f"link add {node} type veth peer name eth0 netns {self._space(node)}")
                self.ip("login", f"link set {node} master eth0 up")
            for host, address in ADDRESSES.items():
                self.ip(host, f"address add {address}/24 dev eth0")
                self.ip(host, "link set eth0 up")
            self.run("login", "true").check_returncode()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make namespaces: {error.stderr}")

    def close(self):
        for host in self._made:
            self.kill(host)
            self._ip("netns", "delete", self._space(host))
        for child in self._children:
            child.kill()
            child.wait()

    def ip(self, host, command):
        self._ip("-n", self._space(host), *command.split())

    def pids(self, host):
        return [int(pid) for pid in self._ip("netns", "pids", self._space(host)).split()]

    def kill(self, host):
        """Everything on the host. Only we start processes in these namespaces."""
        for _ in range(3):
            for pid in self.pids(host):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def start(self, host, *command, log, cwd=None, variables=None):
        with open(log, "a") as output:
            self._children.append(
                subprocess.Popen(
                    self._on(host, command),
                    cwd=cwd,
                    env=self._environment(variables),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            )
        return self._children[-1]

    def run(self, host, *command, cwd=None, variables=None):
        environment = self._environment(variables)
        return subprocess.run(self._on(host, command), cwd=cwd, env=environment, capture_output=True, text=True)

    def _environment(self, variables):
        own = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        return own | self.variables | (variables or {})

    def _on(self, host, command):
        enter = ["unshare", "--uts", "--mount", "sh", "-c", f'{_ENTER} && exec "$@"', "sh", host, self.folder / "hosts"]
        return ["ip", "netns", "exec", self._space(host), *enter, *command]

    def _space(self, host):
        return f"{self._prefix}-{host}"

    def _ip(self, *words):
        return subprocess.run(["ip", *words], env={"PATH": _PATH}, capture_output=True, text=True, check=True).stdout


def start_sshd(network):
    """The `--ssh` command that reaches the nodes."""
    require("ssh", "sshd", "ssh-keygen")
    folder = network.folder
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\n"
    )
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nPidFile none\n"
        f"PasswordAuthentication no\nPermitUserRC no\nSetEnv HOME={folder} CUDA_VISIBLE_DEVICES=\n"
    )
    for node in NODES:
        sshd, log = [shutil.which("sshd", path=_PATH), "-De", "-f", folder / "sshd_config"], folder / f"sshd-{node}.log"
        network.start(node, *sshd, "-o", f"ListenAddress={ADDRESSES[node]}", log=log)
        wait_for(lambda log=log: "listening" in log.read_text(), 20, log.read_text)
    return f"ssh -F {folder}/ssh_config"


def start_slurm(network):
    require("slurmctld", "slurmd", "sbatch", "munged")
    folder = network.folder
    (folder / "state").mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    settings = f"""
        ClusterName=test SlurmctldHost=login SlurmUser=root AuthInfo=socket={folder}/munge.socket,cred_expire=10
        StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n MailProg=/bin/true MpiDefault=none
        SlurmctldPidFile={folder}/slurmctld.pid SlurmdPidFile={folder}/slurmd-%n.pid
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none JobAcctGatherType=jobacct_gather/none
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
        SchedulerParameters=sched_interval=1 PreemptType=preempt/partition_prio PreemptMode=REQUEUE
    """.split()
    settings += [f"NodeName={node} CPUs=2" for node in NODES]
    settings += ["PartitionName=main Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=9"]
    (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
    # No cgroup is used, or mounted in a namespace, but slurmd would look for one to tell the version.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    network.variables["SLURM_CONF"] = str(folder / "slurm.conf")
    log = folder / "slurm.log"
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    network.start("login", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files, log=log)
    wait_for((folder / "munge.socket").exists, 20, log.read_text)
    network.start("login", "slurmctld", "-D", log=log)
    for node in NODES:
        network.start(node, "slurmd", "-D", "-N", node, log=log)
    wait_for(
        lambda: network.run("login", "sinfo", "-hNp", "main", "-o%T").stdout.split() == ["idle"] * 2, 20, log.read_text
    )

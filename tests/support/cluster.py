"""A real Slurm on loopback."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from .user import REPO, base_environment, wait_until

SCRIPT = REPO / "slurm" / "minicluster.sh"
# What makes the test cluster like each site.
SHAPES = {
    "leonardo": {},
    "marenostrum5": {"cores": 80, "partitions": "acc", "qos": "acc_ehpc acc_debug"},
    "lumi": {"cores": 56, "gpus": 8, "partitions": "standard-g small-g dev-g"},
    "frontier": {"cores": 56, "gpus": 8, "partitions": "batch extended", "qos": "debug"},
    "amd-hpcfund": {"cores": 128, "partitions": "mi2104x mi2101x"},
}
_PROGRAMS = ("sbatch", "slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd", "ss")


def is_installed():
    return all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in _PROGRAMS)


# Below the range that the kernel hands out, apart for each test process, and never offered twice within one.
_FIRST_PORTS = itertools.cycle([17000 + (os.getpid() % 50 * 50 + index) * 6 for index in range(50)])


def _free_ports():
    for first in itertools.islice(_FIRST_PORTS, 50):
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            for port in range(first, first + 6):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise RuntimeError("no six ports are free")


@contextlib.contextmanager
def own_freezer():
    """A new cgroup below this process's own, or None where it may not make one."""
    own = re.search(r"^\d+:freezer:(.*)", Path("/proc/self/cgroup").read_text(), re.M)
    try:
        folder = own and tempfile.mkdtemp(prefix="batchyard-", dir=f"/sys/fs/cgroup/freezer{own[1]}")
    except OSError:
        folder = None
    try:
        yield folder
    finally:
        for inner, _, _ in os.walk(folder, topdown=False) if folder else ():
            Path(inner).rmdir()


class Cluster:
    def __init__(self, **shape):
        self._shape = {f"MINICLUSTER_{name.upper()}": str(value) for name, value in shape.items()}

    def __enter__(self):
        self.dir = Path(tempfile.mkdtemp(prefix="batchyard-", dir="/tmp"))
        self.env = base_environment()
        subprocess.run(
            [SCRIPT, "up", self.dir], env=self.env | self._shape | {"MINICLUSTER_PORT": str(_free_ports())}, check=True
        )
        exports = subprocess.run([SCRIPT, "env", self.dir], capture_output=True, text=True, check=True).stdout
        self.env |= dict(shlex.split(line)[1].split("=", 1) for line in exports.splitlines())
        return self

    def __exit__(self, *error):
        subprocess.run([SCRIPT, "down", self.dir], env=self.env, check=True)
        shutil.rmtree(self.dir, ignore_errors=True)

    def call(self, *command):
        done = subprocess.run(command, env=self.env, cwd=self.dir, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def queue(self):
        return self.call("squeue", "--noheader", "--array", "--format=%i").split()

    def final_state(self, job_id):
        def state():
            found = self.call("sacct", "--noheader", "--parsable2", "-X", "-j", job_id, "-o", "State")
            return job_id not in self.queue() and found not in ("", "RUNNING", "PENDING") and found.split()[0]

        return wait_until(state, 90, f"job {job_id} to end")

    @contextlib.contextmanager
    def closed(self):
        """Jobs are accepted, and wait."""
        self.call("scontrol", "update", "PartitionName=boost_usr_prod", "State=DOWN")
        try:
            yield
        finally:
            self.call("scontrol", "update", "PartitionName=boost_usr_prod", "State=UP")

    @contextlib.contextmanager
    def login_of_another(self):
        """The environment of a login node whose own cluster, `front`, has no nodes and shares this one's database."""
        folder = Path(tempfile.mkdtemp(dir=self.dir))
        own = {
            "ClusterName": "front",
            "SlurmctldPort": _free_ports(),
            "StateSaveLocation": folder,
            "SlurmctldPidFile": folder / "pid",
            "SlurmctldLogFile": folder / "log",
            "NodeName": "127.0.1.9 State=FUTURE",
            "PartitionName": "empty Default=YES",
        }
        lines = Path(self.env["SLURM_CONF"]).read_text().splitlines()
        kept = [line for line in lines if not re.match("|".join(own), line)]
        (folder / "slurm.conf").write_text("\n".join([*kept, *(f"{name}={value}" for name, value in own.items()), ""]))
        env = self.env | {"SLURM_CONF": str(folder / "slurm.conf")}
        program = shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin")
        if "front" not in self.call("sacctmgr", "--noheader", "show", "cluster"):
            self.call("sacctmgr", "-i", "add", "cluster", "front")
        with subprocess.Popen([program, "-D"], env=env, stderr=subprocess.DEVNULL) as controller:
            try:
                wait_until(lambda: subprocess.run(["squeue"], env=env, capture_output=True).returncode == 0, 30)
                yield env
            finally:
                controller.kill()

    @contextlib.contextmanager
    def outage(self):
        subprocess.run([SCRIPT, "outage", self.dir], env=self.env, check=True)
        try:
            yield
        finally:
            subprocess.run([SCRIPT, "return", self.dir], env=self.env, check=True)

    def preempt(self):
        """An urgent job takes every node for a moment."""
        self.call("sbatch", "--qos=urgent", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=true")

    def empty(self):
        if self.queue():
            self.call("scancel", "--me")
            wait_until(lambda: not self.queue(), 60, "the queue to empty")

"""Run a rank in the calling process: alone, or as one of the ranks that another launcher started."""

import os
import socket
import sys
import time
from collections.abc import Callable

from batchyard.console.progress import ProgressDisplay
from batchyard.console.tee import logged
from batchyard.hpc_tech.ranks import Rank, free_port
from batchyard.hpc_tech.secrets import secret_values
from batchyard.launch.job import policy, worker
from batchyard.launch.job.records import record_start
from batchyard.runs.folder import Attempt
from batchyard.runs.orphans import ATTEMPT_VARIABLE, ended_with_this_process
from batchyard.runs.outcome import Outcome
from batchyard.slurm.commands import call
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.storage import load_spec


def run_here(attempt: Attempt, rank: Rank) -> Outcome:
    """Run one rank in this process. Rank 0 returns the whole attempt's outcome, and the others their own."""
    spec = load_spec(attempt.run.spec_file)
    if rank.index == 0:
        attempt.write("foreground", True)
        record_start(attempt, spec)
        if attempt.cancel_requested():
            # `cancel` came too early to find a process to signal.
            attempt.write("stop", "cancelled")
    display = ProgressDisplay(live=sys.stderr.isatty())
    with (
        ended_with_this_process(attempt.dir),
        logged(attempt.rank_log(rank.index), secret_values(spec.cluster.secrets), echo=display.clear),
    ):
        try:
            outcome = worker.run_rank(attempt, spec, rank, display)
        finally:
            display.close()
    if rank.index != 0:
        return outcome
    while len(reports := attempt.reports()) < rank.world_size and all(report.kind == "done" for report in reports):
        time.sleep(0.1)
    if outcome.kind == "stopped":
        attempt.write("stop", "user")
    return policy.conclude(attempt, spec, supervised=False)


class Launcher:
    """The outside launcher (torchrun, deepspeed, mpiexec or srun) that started this process as one of several ranks."""

    def __init__(self, name: str, rank: Rank) -> None:
        self.rank = rank
        self.ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", rank.world_size))
        if name in ("openmpi", "mpich"):
            self._meet_through_mpi()
        elif name == "slurm":
            self._meet_through_slurm()

    @classmethod
    def detect(cls) -> "Launcher | None":
        """Return the launcher that started this process, or None if it runs alone."""
        # What a rank's own command or an interactive shell inherits does not make it a rank.
        if ATTEMPT_VARIABLE in os.environ:
            return None
        names = ["torchrun", "openmpi", "mpich"] + ([] if "SLURM_PTY_PORT" in os.environ else ["slurm"])
        ranks = {name: Rank.from_launcher(name) for name in names}
        return next((cls(name, rank) for name, rank in ranks.items() if rank and rank.world_size > 1), None)

    def _meet_through_mpi(self) -> None:
        try:
            from mpi4py import MPI
        except ImportError:
            reason = "Under mpiexec, batchyard needs mpi4py"
            raise Refused(Problem("", None, reason, "Install the mpi extra.")) from None
        world = MPI.COMM_WORLD
        if world.size != self.rank.world_size:
            reason = f"mpi4py sees {world.size} of the {self.rank.world_size} ranks"
            raise Refused(Problem("", None, reason, "Use the mpiexec of the MPI library that mpi4py was built for."))
        hosts = world.allgather(socket.gethostname())
        self.ranks_per_node = hosts.count(hosts[0])
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1" if len(set(hosts)) == 1 else hosts[0])
        os.environ.setdefault("MASTER_PORT", str(world.bcast(free_port())))

    def _meet_through_slurm(self) -> None:
        hosts = call("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()
        self.ranks_per_node = self.rank.world_size // len(hosts)
        os.environ.setdefault("MASTER_ADDR", hosts[0])
        step = int(os.environ["SLURM_JOB_ID"]) * 7 + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_PORT", str(20000 + step % 10000))

    def overrides(self) -> list[str]:
        nodes = self.rank.world_size // self.ranks_per_node
        return [f"resources.nodes={nodes}", f"resources.ranks_per_node={self.ranks_per_node}"]

    def decided_by_first(self, decide: Callable[[], str]) -> str:
        """Call `decide` on rank 0, and return its answer on every rank. If it raises, theirs is empty."""
        from batchyard.hpc_tech.devices import rendezvous

        store = rendezvous(self.rank.index, self.rank.world_size)
        key = f"batchyard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        if self.rank.index != 0:
            answer = store.get(key).decode()
            store.set(f"{key}/{self.rank.index}", "read")
            return answer
        answer = ""
        try:
            answer = decide()
            return answer
        finally:
            store.set(key, answer)
            # The store ends with this process, so wait until every rank has read it.
            store.wait([f"{key}/{index}" for index in range(1, self.rank.world_size)])

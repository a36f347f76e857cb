"""The root, its runs and their attempts, with the names of all their files."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from batchyard.runs import files
from batchyard.runs.outcome import Outcome
from batchyard.runs.processes import ProcessId
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.paths import absolute

RUN_ID = re.compile(r".+-(?P<hash>[0-9a-f]{10}(-\d+)?)")
# Also matches an id whose hash is cut short.
ENDS_LIKE_A_RUN = re.compile(r"(^|-)[0-9a-f]{4,10}(-\d+)?$")


class Claim(TypedDict):
    """The record of which job may run an attempt. A job leaves a run alone unless the run's latest claim names it."""

    job: str  # the job's folder, relative to the root
    lane: int  # the index of its task in the job array
    scheduler: str
    code: str
    user: str
    submitter: ProcessId
    time: float
    after: list[str]  # the runs that must complete first
    point: str  # the values that tell this run from the rest of its sweep
    follows: NotRequired[str | None]  # for a follow-up, the run whose job it shares
    name: NotRequired[str | None]
    in_pipeline: NotRequired[bool]  # its name is that of a pipeline's entry
    shell_line: NotRequired[str | None]
    relayed: NotRequired[bool]  # its job is queued by the one before it
    cluster: NotRequired[str | None]  # Slurm's name for it: several clusters may share a file system
    slurm_cluster: NotRequired[str | None]  # what Slurm's commands need after -M to reach the job


class JobRecord(TypedDict):
    id: str
    process: NotRequired[ProcessId]


class Progress(TypedDict, total=False):
    step: int
    total: int
    loss: float
    phase: str  # the slow phase that is going on; empty between steps
    saved_step: int
    steps_before: int  # the steps that were done before this attempt's first
    step_seconds: float
    stop_seconds: float  # how long stopping cleanly is expected to take
    time: float  # when this was written
    mean_step_seconds: float  # with the validating and saving between the steps
    slow_nodes: list[str]  # those that the other nodes keep waiting for


class WarningRecord(TypedDict):
    text: str
    good_until: int | None  # the last step whose checkpoint is sound, where later ones may not be


def exclusion_mark(sweep_dir: Path, run_id: str, node: str) -> Path:
    return sweep_dir / "excluded" / f"{node}@{run_id}"


def excluded_nodes(sweep_dir: Path) -> dict[str, list[str]]:
    """Return the nodes that a submission avoids, by the id of the run that failed on them."""
    found: dict[str, list[str]] = {}
    for node, _, run_id in sorted(name.partition("@") for name in files.names_in(sweep_dir / "excluded")):
        found.setdefault(run_id, []).append(node)
    return found


@dataclass(frozen=True)
class Attempt:
    """One start of a run's ranks."""

    dir: Path

    @property
    def number(self) -> int:
        return int(self.dir.name)

    @property
    def run(self) -> "Run":
        return Run(self.dir.parents[1])

    @property
    def job_log(self) -> Path:
        return self.dir / "job.log"

    def rank_log(self, rank: int) -> Path:
        return self.dir / f"rank-{rank}.log"

    def usage_file(self, rank: int) -> Path:
        return self.dir / f"usage-{rank}.jsonl"

    def read(self, record: str) -> Any:
        # Making a Path takes as long as reading the file.
        return files.read_json(f"{self.dir}/{record}.json")

    def write(self, record: str, value: Any) -> None:
        files.write_json(self.dir / f"{record}.json", value)

    def claim(self) -> Claim | None:
        claim = self.read("claim")
        if not (isinstance(claim, dict) and claim.keys() >= Claim.__required_keys__):
            return None
        if not isinstance(claim["after"], list):
            # Format 1 had a key for each of two kinds of waiting.
            waits = [claim["after"], claim.pop("prepared_by", None)]
            claim |= {"after": list(filter(None, waits)), "follows": claim["after"]}
        return cast(Claim, claim)

    def job(self) -> JobRecord | None:
        return self.read("job")

    def progress(self) -> Progress:
        return self.read("progress") or Progress()

    def has_started(self) -> bool:
        return (self.dir / "started.json").exists()

    def outcome(self) -> Outcome | None:
        record = self.read("outcome")
        return files.as_record(Outcome, record) if record else None

    def end(self, outcome: Outcome) -> None:
        self.write("outcome", dataclasses.asdict(outcome))

    def report(self, outcome: Outcome) -> None:
        self.write(f"rank-{outcome.rank}", dataclasses.asdict(outcome))

    def reports(self) -> list[Outcome]:
        """Return the outcomes of the ranks that lived to write one."""
        return [
            files.as_record(Outcome, record)
            for path in self.dir.glob("rank-*.json")
            if (record := files.read_json(path))
        ]

    def hold_reserve(self) -> None:
        """Set aside some disk space, which is released when the disk is full so that the failure can be recorded."""
        (self.dir / ".reserve").write_bytes(os.urandom(1 << 17))

    def release_reserve(self) -> None:
        (self.dir / ".reserve").unlink(missing_ok=True)

    def _cancel_mark(self) -> Path:
        """Return the file that marks a run as cancelled. A job's attempts share it, so that a retry cannot miss it."""
        claim = self.claim()
        return self.run.dir / f".cancelled-{claim['job'].rpartition('/')[2] if claim else ''}"

    def request_cancel(self) -> None:
        try:
            self._cancel_mark().touch()
        except OSError:
            self.release_reserve()
            self._cancel_mark().touch()

    def cancel_requested(self) -> bool:
        return self._cancel_mark().exists()


@dataclass(frozen=True)
class Run:
    dir: Path

    @property
    def id(self) -> str:
        return self.dir.name

    @property
    def root(self) -> "Root":
        return Root(self.dir.parents[1])

    @property
    def spec_file(self) -> Path:
        return self.dir / "spec.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.dir / "metrics.jsonl"

    @property
    def result_file(self) -> Path:
        return self.dir / "result.json"

    @property
    def warnings_file(self) -> Path:
        return self.dir / "warnings.json"

    @property
    def predictions_file(self) -> Path:
        return self.dir / "predictions.jsonl"

    @property
    def validation_file(self) -> Path:
        return self.dir / "validation.jsonl"

    @property
    def checkpoints_dir(self) -> Path:
        return self.dir / "checkpoints"

    @property
    def model_dir(self) -> Path:
        return self.dir / "model"

    def model_at(self, step: int | None) -> Path:
        """Return the folder of the run's model at a step, or of its final model for None."""
        return self.model_dir if step is None else self.checkpoints_dir / f"checkpoint-{step}"

    def is_completed(self) -> bool:
        return self._result() is not None

    def _result(self) -> dict[str, Any] | None:
        """Return `result.json` if batchyard wrote it. A user's script may write a file of this name too."""
        found = files.read_json(self.result_file)
        return found if isinstance(found, dict) and isinstance(found.get("metrics"), dict) else None

    def metrics(self) -> dict[str, Any]:
        """Return the metrics of the run's result, which are empty until it has completed."""
        return (self._result() or {}).get("metrics", {})

    def warning_records(self) -> dict[str, WarningRecord]:
        """Return the run's warnings by topic. If a user's script has written a file of this name, there are none."""
        found = files.read_json(self.warnings_file)
        records = found.items() if isinstance(found, dict) else ()
        return {topic: one for topic, one in records if isinstance(one, dict) and one.keys() == {"text", "good_until"}}  # type: ignore[misc]

    def warnings(self) -> list[str]:
        return [record["text"] for record in self.warning_records().values()]

    def last_good_step(self) -> int | None:
        """Return the step of the last checkpoint from before the trouble that the run warns of, if there is one."""
        limits = [limit for record in self.warning_records().values() if (limit := record["good_until"]) is not None]
        return self.last_checkpoint_by(min(limits)) if limits else None

    def last_checkpoint_by(self, step: int) -> int | None:
        found = (re.fullmatch(r"checkpoint-(\d+)", name) for name in files.names_in(self.checkpoints_dir))
        return max((saved for match in found if match and (saved := int(match[1])) <= step), default=None)

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.dir / f"attempts/{number}")

    def attempts(self) -> list[Attempt]:
        numbers = sorted(int(name) for name in files.names_in(self.dir / "attempts") if name.isdigit())
        return [self.attempt(number) for number in numbers]

    def latest_attempt(self) -> Attempt | None:
        attempts = self.attempts()
        return attempts[-1] if attempts else None

    def latest_claim(self) -> Claim | None:
        attempt = self.latest_attempt()
        return attempt.claim() if attempt else None

    def name(self, claim: Claim | None = None) -> str | None:
        """Return the run's label, from `rename` or else from its submission. A known latest `claim` saves a read."""
        claim = claim or self.latest_claim()
        return self.new_name() or (claim.get("name") if claim else None)

    def is_in_pipeline(self) -> bool:
        return bool((claim := self.latest_claim()) and claim.get("in_pipeline"))

    def new_name(self) -> str | None:
        return files.read_json(f"{self.dir}/name.json")

    def rename(self, name: str) -> None:
        files.write_json(self.dir / "name.json", name)

    def waits_for(self) -> list["Run"]:
        claim = self.latest_claim()
        return list(map(self.root.run, claim["after"])) if claim else []

    def add_attempt(self, number: int, claim: Claim, job: JobRecord | None = None) -> Attempt | None:
        """Create an attempt, with its `job` if known, in one step. Returns None if another process took the number."""
        attempt = self.attempt(number)
        try:
            with files.new_folder(attempt.dir) as folder:
                (folder / "claim.json").write_text(files.as_json_lines([claim]), encoding="utf-8")
                if job:
                    files.write_json(folder / "job.json", job)
        except FileExistsError:
            return None
        return attempt


@dataclass(frozen=True)
class Root:
    dir: Path

    @classmethod
    def locate(cls, given: str | None = None, site_root: str | None = None) -> "Root":
        folder = absolute(given or os.environ.get("BATCHYARD_ROOT") or site_root or "outputs")
        if os.path.isfile(folder):  # noqa: PTH113
            raise Refused(Problem("root", folder, "is a file", "Name the folder that holds runs/."))
        return cls(folder)

    @property
    def code_dir(self) -> Path:
        return self.dir / "code"

    @property
    def cache_dir(self) -> Path:
        return self.dir / "cache"

    @property
    def staged_dir(self) -> Path:
        return self.dir / "staged"

    @property
    def sweeps_dir(self) -> Path:
        return self.dir / "sweeps"

    def sweep_ids(self) -> list[str]:
        """Return the ids of all submissions, the oldest first."""
        return sorted(files.names_in(self.sweeps_dir))

    def sweep_record(self, sweep_id: str) -> dict[str, Any]:
        """Return a submission's `runs`, its `name`, and whether it `resumes` an earlier one."""
        return {"runs": []} | (files.read_json(self.sweeps_dir / sweep_id / "sweep.json") or {})

    def runs_of_sweep(self, sweep_id: str) -> list[str]:
        return self.sweep_record(sweep_id)["runs"]

    def rename_sweep(self, sweep_id: str, name: str) -> None:
        files.write_json(self.sweeps_dir / sweep_id / "sweep.json", self.sweep_record(sweep_id) | {"name": name})

    def run(self, run_id: str) -> Run:
        return Run(self.dir / f"runs/{run_id}")

    def run_ids(self) -> list[str]:
        return sorted(filter(RUN_ID.fullmatch, files.names_in(self.dir / "runs")))

    def matching(self, prefix: str) -> list[str]:
        """Return this id if a run has it, or else all ids that start this way, or whose hash does."""
        ids = self.run_ids() if prefix else []
        if prefix in ids:
            return [prefix]
        by_hash = [name for name in ids if len(prefix) >= 4 and RUN_ID.sub(r"\g<hash>", name).startswith(prefix)]
        return [name for name in ids if name.startswith(prefix)] or by_hash

"""`clean` takes only what is ours and spare, and what a purge has taken is noticed or put back."""

import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from batchyard.hpc_tech.staging import listings
from batchyard.launch import lost_files
from batchyard.launch.control.cleanup import Cleaner
from batchyard.launch.plan.shared_root import check_shared_root
from batchyard.launch.snapshot import Snapshot, digest_of
from batchyard.runs import files, processes
from batchyard.runs.checkpoints import Checkpoints, is_whole
from batchyard.runs.context import Context
from batchyard.runs.folder import Root
from batchyard.runs.outcome import Outcome
from batchyard.slurm import limits
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import dump_spec, load_spec

from support.format_1 import FINISHED, STOPPED, STORED, as_if_never_moved, copy_project
from support.records import write_run

pytestmark = pytest.mark.slow

TRAINING = load_spec(STORED / "root/runs" / STOPPED / "spec.yaml")
MODEL = {"config.json": '{"use_cache": false}', "tokenizer.json": "{}", "pytorch_model.bin": "weights"}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def add_run(root, number, state, *, steps=(), code="", **changes):
    """A queued one is held by this process."""
    run = root.run(f"run-{number:010x}")
    claim = json.loads((STORED / "root/runs" / STOPPED / "attempts/1/claim.json").read_text())
    attempt = run.add_attempt(1, claim | {"code": code}, {"id": "local-1", "process": processes.identify()})
    sections = {name: getattr(TRAINING, name).model_copy(update=values) for name, values in changes.items()}
    run.spec_file.write_text(dump_spec(TRAINING.model_copy(update=sections)))
    checkpoints = Checkpoints(Context(attempt), keep=None)
    for step in steps:
        for name, text in (MODEL | {"optimizer.pt": "moments"}).items():
            write(checkpoints.staging_dir / f"checkpoint-{step}" / name, f"{text}{' ' * step}")
        checkpoints.commit(step, checkpoints.context.peers)
    if state == "completed":
        files.write_json(run.result_file, {"metrics": {"steps": max(steps, default=0)}})
        for name, text in MODEL.items():
            write(run.model_dir / name, text)
    elif state == "stopped":
        attempt.end(Outcome("stopped"))
    return run


def add_snapshot(root, text):
    contents = {"__main__.py": text.encode(), "batchyard/a.py": b"a"}
    Snapshot(folder := root.code_dir / digest_of(contents), contents).write()
    write(folder / "batchyard/__pycache__/a.cpython-312.pyc")
    return folder


def add_input(root, version):
    folder = write(root.staged_dir / f"inputs/{0:012x}/{version:012x}/data.tsv").parent
    subprocess.run(["bash", "-c", listings.write_line(folder / ".ready")], check=True)
    return folder


def make_old(root):
    for index, folder in enumerate(sorted(path for path in root.dir.rglob("*") if not path.is_symlink())):
        os.utime(folder, (index, index))


def on_disk(folder):
    return {
        (status := path.lstat()).st_ino: status.st_size
        for path in folder.rglob("*")
        if path.is_file() or path.is_symlink()
    }


@pytest.mark.parametrize("seed", range(12))
def test_clean_takes_nothing_foreign_and_nothing_needed(cli, user, seed):
    chance, root = random.Random(seed), Root(user.root)
    states = ["completed", "completed", "stopped", "stopped", "queued"]
    runs = [add_run(root, number, chance.choice(states), steps=(1, 2, 3)) for number in range(5)]
    snapshots, inputs = [add_snapshot(root, text) for text in "abc"], [add_input(root, number) for number in range(3)]
    write(root.cache_dir / f"tokens-{0:016x}/train.tokens")
    # Nothing below touches this one, so every seed has something to remove.
    saved, needed = [run.checkpoints_dir / f"checkpoint-{step}" for run in runs for step in (1, 2, 3)], []
    spare = add_run(root, 99, "completed", steps=(1,)).checkpoints_dir / "checkpoint-1"
    for number, base in enumerate(chance.sample(saved, 4), 10):
        state, way = chance.choice(["queued", "stopped", "completed"]), chance.randrange(4)
        (alias := user.cwd / f"alias-{number}").symlink_to(base)
        changes = [
            {"model": {"name": str(base)}},
            {"model": {"name": str(alias)}},
            {"command": {"line": f"score --from={base.relative_to(user.cwd)}/config.json"}},
            {},
        ][way]
        dependent = add_run(
            root, number, state, code=snapshots[0].name, data={"path": f"{inputs[0]}/data.tsv"}, **changes
        )
        if not changes:
            (dependent.dir / "start").symlink_to(base)
        needed += [base, *[snapshots[0]] * (state == "queued"), *[inputs[0]] * (state != "completed")]
    for run in runs:
        ours = [path for path in (*run.dir.glob("model/*"), *run.dir.glob("checkpoints/*-[23]/*")) if path.is_file()]
        for path in chance.sample([*sorted(ours), run.spec_file], chance.randrange(4)):
            path.unlink()
        if chance.random() < 0.3:
            shutil.rmtree(run.model_dir, ignore_errors=True)

    folders = sorted(path for path in root.dir.rglob("*") if path.is_dir() and spare not in (path, *path.parents))
    foreign = [write(folder / "notes.txt") for folder in chance.sample(folders, 15)]
    names = ["code/mine/a.py", f"code/{'a' * 12}/__main__.py", "cache/mine/train.tokens", "cache/tokens-mine/a"]
    names += [f"staged/environments/{'b' * 12}/ready", f"staged/inputs/{0:012x}/mine/a"]
    names += [f"runs/{run.id}/checkpoints/{name}" for run in runs for name in ("last.pt", "checkpoint-0/optimizer.pt")]
    foreign += [write(root.dir / name) for name in names]
    foreign += [write(runs[0].checkpoints_dir / "checkpoint-0/manifest.json", '{"files": ["optimizer.pt"]}')]
    outside = shutil.copytree(spare, user.cwd / "outside")
    for link in (root.cache_dir / f"tokens-{1:016x}", spare.with_name("checkpoint-0"), chance.choice(saved) / "link"):
        link.symlink_to(outside)
        foreign += [link, *outside.iterdir()]
    os.link(spare / "optimizer.pt", user.cwd / "kept.pt")
    make_old(root)

    def abilities(run):
        last_whole = max(
            (folder.name for folder in run.checkpoints_dir.glob("*-[123]") if is_whole(folder)), default=""
        )
        has_model = lost_files.has_model(run)
        return has_model or (lost_files.can_restore_model(run), last_whole)

    kept = [*foreign, *(path for folder in (*needed, inputs[-1]) for path in folder.rglob("*"))]
    able, before = [abilities(run) for run in runs], on_disk(user.cwd)
    listed, removed = (json.loads(cli("clean", "--json", *words).stdout) for words in ((), ("--yes",)))
    assert [path for path in kept if not os.path.lexists(path)] == []
    assert [abilities(run) for run in runs] == able
    assert not spare.exists()
    freed = sum(before[inode] for inode in before.keys() - on_disk(user.cwd).keys())
    assert sum(row["bytes"] for row in listed) == sum(row["bytes"] for row in removed) == freed


def test_clean_removes_each_kind_of_leftover(cli, user):
    root = Root(user.root)
    done, stopped = add_run(root, 1, "completed", steps=(1,)), add_run(root, 2, "stopped", steps=(1, 2))
    spare = [
        add_snapshot(root, "a"),
        add_input(root, 0),
        *(run.checkpoints_dir / "checkpoint-1" for run in (done, stopped)),
    ]
    spare.append(write(root.cache_dir / f"tokens-{0:016x}/train.tokens").parent)
    spare.append(write(stopped.checkpoints_dir / "unfinished/checkpoint-3/optimizer.pt").parents[1])
    spare.append(write(done.checkpoints_dir / "best-1-1/model.safetensors").parent)
    add_input(root, 1)
    make_old(root)
    assert {Path(row["path"]) for row in json.loads(cli("clean", "--yes", "--json").stdout)} == set(spare)
    assert not any(folder.exists() for folder in spare)


def test_a_scripts_best_checkpoint_stays_and_gives_its_model_back(cli, user):
    run = add_run(Root(user.root), 1, "stopped", steps=(1, 2))
    checkpoints = Checkpoints(Context(run.attempt(1)), keep=None)
    write(checkpoints.staging_dir / "checkpoint-3/trainer_state.json", '{"best_global_step": 2}')
    checkpoints.commit(3, checkpoints.context.peers)
    cli("clean", "--yes")
    assert sorted(path.name for path in run.checkpoints_dir.iterdir()) == ["checkpoint-2", "checkpoint-3"]
    files.write_json(run.result_file, {"metrics": {"steps": 3, "best_step": 2}})
    assert lost_files.restore_model(run) and (run.model_dir / "pytorch_model.bin").read_text() == "weights  "


def test_clean_spares_the_run_that_an_unfinished_line_names(cli, user, planned):
    run = add_run(Root(user.root), 1, "completed", steps=(1,))
    (spec,) = planned("action=command", f"command.line=python average.py run:{run.id}")
    line = write_run(user, "average", spec, failure="a bug")
    cli("clean", "--yes")
    assert (run.checkpoints_dir / "checkpoint-1").exists()
    files.write_json(line.result_file, {"metrics": {}})
    cli("clean", "--yes")
    assert not (run.checkpoints_dir / "checkpoint-1").exists()


def test_clean_looks_again_before_it_removes(user):
    root = Root(user.root)
    base, lost, other = (add_run(root, number, "completed", steps=(1,)) for number in range(3))
    snapshot = add_snapshot(root, "a")
    make_old(root)
    cleaner = Cleaner(root)
    leftovers = cleaner.find()
    assert len(leftovers) == 4
    add_run(root, 9, "queued", model={"name": str(base.checkpoints_dir / "checkpoint-1")})
    shutil.rmtree(lost.model_dir)
    os.utime(snapshot, (time.time(),) * 2)
    assert [leftover.path.parent for leftover, _, _ in cleaner.remove(leftovers)] == [other.checkpoints_dir]


def test_a_purged_snapshot_is_written_again(tmp_path):
    snapshot = Snapshot(tmp_path / "code", {"a/b.py": b"b", "c.py": b"c"})
    snapshot.write()
    shutil.rmtree(snapshot.dir / "a")
    (snapshot.dir / "c.py").write_text("")
    snapshot.write()
    assert {name: (snapshot.dir / name).read_bytes() for name in snapshot.contents} == snapshot.contents


def test_a_lost_spec_is_read_from_the_attempt_or_written_again(cli, run_here):
    run = run_here("action=command", "command.line=true")
    (run / "spec.yaml").unlink()
    assert load_spec(run / "spec.yaml").command.line == "true"

    (run / "attempts/1/spec.yaml").unlink()
    assert "Submit the run's command again" in cli("resume", run.name, status=2).stderr
    assert "Wrote the lost spec.yaml" in cli("action=command", "command.line=true").stdout
    assert load_spec(run / "spec.yaml").command.line == "true"


def test_a_model_of_format_1_that_lost_its_spec_can_be_named_by_its_folder(cli, user):
    copy_project(user)
    as_if_never_moved(user)
    (user.root / "runs" / FINISHED / "spec.yaml").unlink()
    words = ("experiment=mt-eval", "dry_run=true")
    assert "name its model/ folder" in cli(*words, f"model.name={FINISHED}", status=2).stderr
    assert "is not known" in cli(*words, f"model.name=outputs/runs/{FINISHED}/model").stderr


@pytest.mark.parametrize(
    "words", [("resume", STOPPED), ("experiment=mt-eval", f"model.name={STOPPED}", "--cfg", "job")]
)
def test_a_lost_model_comes_back_from_the_checkpoint_of_its_result(cli, user, words):
    copy_project(user)
    as_if_never_moved(user)
    run, scoring = Root(user.root).run(STOPPED), ("experiment=mt-eval", f"model.name={STOPPED}", "dry_run=true")
    files.write_json(run.result_file, {"metrics": {"steps": 7}})
    assert "no checkpoint of its last step" in cli(*scoring, status=2).stderr
    files.write_json(run.result_file, {"metrics": {"steps": 6}})
    (run.checkpoints_dir / "checkpoint-6/optimizer.pt").unlink()
    assert "puts it back" in cli(*scoring, status=2).stderr
    cli(*words)
    cli(*scoring)
    weights = (folder / "model.safetensors" for folder in (run.model_dir, run.checkpoints_dir / "checkpoint-6"))
    assert next(weights).read_bytes() == next(weights).read_bytes()
    assert files.read_json(run.model_dir / "config.json")["use_cache"]


@pytest.mark.parametrize(("address", "levels"), [("192.0.2.1", ["error"]), ("127.0.0.1", [])])
def test_a_root_that_only_this_node_sees_is_refused_for_a_job_elsewhere(planned, user, monkeypatch, address, levels):
    node = f"NodeName=far-1 NodeAddr={address} NodeHostName=far-1 Partitions=main"
    monkeypatch.setattr(limits, "_ask", lambda *command, cluster=None: node)
    (user.cwd / "link").symlink_to(write(user.cwd / "local/file").parent)
    words = ("action=command", "command.line=true", "cluster=slurm", f"cluster.storage.node_local=[{user.cwd}/local]")
    for root in ("link/runs", "/dev/shm/runs"):
        spec = PlannedSpec.model_validate(planned(*words, f"root={root}")[0])
        assert [problem.level for problem in check_shared_root(spec, on_site=True)] == levels

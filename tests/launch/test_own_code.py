"""A run's id covers the user's code that it executes, and a queued run executes that code and no other."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from batchyard.launch.job.foreground import run_here as run_attempt
from batchyard.launch.own_code.finding import code_of
from batchyard.spec.spec import PlannedSpec

from support import fake_primus
from support.user import all_logs, read_json, result

pytestmark = pytest.mark.slow

SHOW = "import pathlib, sys\nimport util\nprint('ran', util.WORD, (pathlib.Path(__file__).parent / 'data').read_text())"
PROJECT = {
    "train.py": SHOW,
    "util.py": "WORD = 'old'",
    "data": "top-data",
    "unrelated.py": "",
    "cfg.yaml": "word: old",
    "ds_config.json": "{}",
    "sub/x.py": SHOW,
    "sub/util.py": "WORD = 'old'",
    "sub/data": "sub-data",
    "pkg/__init__.py": "",
    "pkg/mod.py": "from .deep import WORD\nprint('ran', WORD)",
    "pkg/deep.py": "WORD = 'old'",
    "pkg/unused.py": "",
    "src/lib/__init__.py": "WORD = 'old'",
    "uses_lib.py": "import lib; print('ran', lib.WORD)",
    "adds_path.py": "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), 'src'))\nimport uses_lib",
    "by_name.py": "import importlib, sys\nprint('ran', importlib.import_module(sys.argv[1]).WORD)",
    "spawns.py": "import subprocess, sys\nsubprocess.run([sys.executable, 'sub/x.py'], check=True)",
    "spawns_module.py": "import os\nos.system('python -m pkg.mod')",
    "run.sh": '#!/bin/bash\n# isn\'t unrelated.py\nHERE="$(cd "$(dirname "$0")" && pwd)"\nbash "$HERE/jobs/inner.sh" x',
    "jobs/inner.sh": 'cd "$(dirname "${BASH_SOURCE[0]}")/../sub"\npython \\\n  "$1.py" && touch made-here',
}
OF_TRAIN, OF_SUB = {"train.py", "util.py"}, {"sub/x.py", "sub/util.py"}
OF_PKG = {"pkg/__init__.py", "pkg/mod.py", "pkg/deep.py"}
# A queued run of each of these survives any edit.
REDIRECTED = {
    "python train.py --log unrelated.log 2>&1 | tee log": OF_TRAIN,
    "python -u $PWD/train.py": OF_TRAIN,
    "python $SCRIPT": OF_TRAIN,
    "python -m pkg.mod": OF_PKG,
    "(cd sub && python x.py); python train.py": OF_TRAIN | OF_SUB,
    "for name in train sub/x; do python $name.py; done": OF_TRAIN | OF_SUB,
    "./run.sh": {"run.sh", "jobs/inner.sh", *OF_SUB},
    "bash -c 'cd sub; python x.py'": OF_SUB,
    'echo "$(python train.py)"': OF_TRAIN,
    "PYTHONPATH=src python uses_lib.py": {"uses_lib.py", "src/lib/__init__.py"},
    "python adds_path.py": {"adds_path.py", "uses_lib.py", "src/lib/__init__.py"},
    "python by_name.py pkg.deep": {"by_name.py", "pkg/__init__.py", "pkg/deep.py"},
    "echo ran $(cut -c7- <cfg.yaml)": {"cfg.yaml"},
}
OTHERS = {
    "torchrun --nproc-per-node 2 train.py --config=cfg.yaml": {"cfg.yaml", *OF_TRAIN},
    "accelerate launch --config_file cfg.yaml -m pkg.mod": {"cfg.yaml", *OF_PKG},
    "deepspeed train.py --deepspeed ds_config.json": {"ds_config.json", *OF_TRAIN},
    "python spawns.py": {"spawns.py", *OF_SUB},
    "python spawns_module.py": {"spawns_module.py", *OF_PKG},
    "python -c 'import util'": {"util.py"},
    "python - <<END\nimport util\nEND\npython sub/x.py": {"util.py", *OF_SUB},
    "CONFIG=cfg.yaml python train.py": {"cfg.yaml", *OF_TRAIN},
    "python train.py --output cfg.yaml >ds_config.json": OF_TRAIN,
    "echo pass >unrelated.py; python unrelated.py": set(),
    "echo train.py; python -m json.tool data": set(),
}


@pytest.fixture
def project(user):
    def write():
        for name, text in PROJECT.items():
            user.write(name, text).chmod(0o755 if text.startswith("#!") else 0o644)

    write()
    return write


@pytest.fixture
def queued(cli, monkeypatch):
    """Submits some words, and lets `meanwhile` happen between the claim and the start."""

    def run(*words, meanwhile, status=0):
        def start_later(attempt, rank):
            meanwhile()
            return run_attempt(attempt, rank)

        with monkeypatch.context() as patch:
            patch.setattr("batchyard.launch.job.foreground.run_here", start_later)
            return Path(json.loads(cli(*words, "--json", status=status).stdout.splitlines()[-1])[0]["dir"])

    return run


def words_of(line):
    return ("action=command", f"command.line={line}", *["env.SCRIPT=train.py"] * ("$SCRIPT" in line))


def test_a_lines_code_is_what_it_names_and_what_that_names(project, user, planned):
    found = {}
    for line in REDIRECTED | OTHERS:
        code = code_of(PlannedSpec.model_validate(planned(*words_of(line))[0]))
        found[line] = set(map(code.name_of, code.digests))
    assert found == REDIRECTED | OTHERS


def test_the_id_follows_the_codes_content_and_not_its_place(project, user, dry_run, monkeypatch):
    def run_id():
        return dry_run(*words_of("python train.py"))[0]["id"]

    first = run_id()
    user.write("unrelated.py", "edited")
    monkeypatch.chdir(shutil.copytree(user.cwd, user.cwd / "elsewhere"))
    assert run_id() == first
    user.write("elsewhere/util.py", "WORD = 'new'")
    assert run_id() != first


def test_what_a_line_writes_does_not_hide_its_run(user, cli):
    user.write("writes.py", "import sys, time\nfor name in sys.argv[1:]: open(name, 'w').write(str(time.time()))")
    words = words_of("python writes.py params.json metrics.yaml && python writes.py made.py | tee log.yaml")
    cli(*words)
    assert "already completed" in cli(*words).stdout
    user.write("metrics.yaml", "now an input")
    assert "already completed" not in cli(*words, "dry_run=true").stdout


def test_a_queued_line_runs_the_code_as_submitted(project, user, queued):
    def edit():
        for name in set().union(*REDIRECTED.values()):
            (user.cwd / name).unlink() if name in ("train.py", "jobs/inner.sh", *OF_PKG) else user.write(
                name, "raise SystemExit(9)"
            )

    # All in one line, since each run takes a while.
    line = " && ".join(f"({part})" for part in REDIRECTED)
    run = queued(*words_of(line), meanwhile=edit)
    said = [line.split()[1:] for line in all_logs(run).splitlines() if line.startswith("ran ")]
    assert [words[0] for words in said] == ["old"] * (len(REDIRECTED) + 2)
    assert (said[0][1], said[4][1]) == ("top-data", "sub-data")
    assert (user.cwd / "log").exists()
    assert (user.cwd / "sub/made-here").exists()
    assert not (run / "code-edited.json").exists()


def test_what_a_copy_writes_beside_itself_ends_up_in_the_project(user, queued):
    script = user.write("a b/save.py", "import pathlib\n(pathlib.Path(__file__).parent / 'saved').write_text('old')")
    queued(*words_of("python 'a b/save.py'"), meanwhile=lambda: script.write_text(""))
    assert (user.cwd / "a b/saved").read_text() == "old"
    assert script.read_text() == ""
    assert not list(user.root.glob("sweeps/*/job-*/code-*"))


def test_an_edit_that_no_copy_can_stand_in_for_fails_the_run(project, user, queued):
    run = queued(*words_of("python spawns.py"), meanwhile=lambda: user.write("sub/util.py", "WORD = 'new'"), status=1)
    assert "sub/util.py has changed since the run was submitted" in all_logs(run)
    assert "ran new" not in all_logs(run)
    assert "Traceback" not in all_logs(run)


def test_a_run_whose_later_step_read_an_edit_is_not_the_originals(project, user, cli):
    user.write("edit", "WORD = 'new'")
    words = words_of("dd if=edit of=$(echo util).py status=none; python train.py")
    assert "util.py changed while the line ran" in cli(*words).stderr
    project()
    assert "already completed" not in cli(*words, "dry_run=true").stdout


def test_a_file_with_a_credential_is_not_copied(user, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    user.write("keys.sh", "export WANDB_API_KEY=planted0123456789")
    user.write("uses.py", "TOKEN = 'planted-token'")
    cli(*words_of("source keys.sh && python uses.py"))
    assert not [path for path in user.root.glob("[rs]*/**/*.*") if b"planted" in path.read_bytes()]


def test_a_run_that_was_resumed_with_an_edit_is_not_the_originals(user, cli, run_here):
    words = words_of("sh go.sh")
    user.write("go.sh", "test -e ready")
    cli(*words, status=1)
    (run,) = user.root.glob("runs/*")
    user.write("go.sh", "true")
    cli("resume", run.name)
    assert len({read_json(path)["fingerprint"] for path in run.glob("attempts/*/code.json")}) == 2
    user.write("go.sh", "test -e ready")
    user.write("ready", "")
    assert run_here(*words).name == f"{run.name}-2"
    assert "already completed" in cli(*words).stdout


def test_a_run_without_a_fingerprint_of_its_code_is_resumed(user, cli):
    user.write("go.sh", "test -e ready")
    cli(*words_of("sh go.sh"), status=1)
    (spec,) = user.root.glob("runs/*/spec.yaml")
    spec.write_text(re.sub(r"(?m)^fingerprints:\n( .*\n)*", "", spec.read_text()))
    user.write("ready", "")
    cli("resume", spec.parent.name)


def test_an_actions_id_covers_what_it_imports_also_from_an_editable_install(user, dry_run, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(user.cwd / "src")])
    action = user.own_action("import helper\ndef run(spec, context):\n    from editable import deep")
    for name in ("helper.py", "unrelated.py", "src/editable/__init__.py", "src/editable/deep.py"):
        user.write(name, "def run(spec, context): ...")
    ids = []
    for name in ("unrelated.py", "unrelated.py", "helper.py", "src/editable/deep.py"):
        user.write(name, f"def run(spec, context): return {len(ids)}")
        ids.append((dry_run(action)[0]["id"], dry_run(action, "action.run=editable.deep:run")[0]["id"]))
    assert [len(set(column)) for column in zip(*ids, strict=True)] == [3, 2]


def test_the_id_covers_the_code_of_a_primus_checkout(user, planned):
    fake_primus.write_checkout(user.cwd / "Primus")
    words = ("action=primus", "primus.path=Primus", "primus.config=examples/megatron/configs/MI355X/tiny.yaml")
    before = planned(*words)[0]["fingerprints"]
    user.write("Primus/output/log.yaml", "")
    assert planned(*words)[0]["fingerprints"] == before
    user.write("Primus/primus/patch.py", "")
    assert planned(*words)[0]["fingerprints"] != before


def test_all_ranks_of_a_queued_job_run_the_code_as_submitted(member, cluster):
    for name in ("train.py", "util.py", "data"):
        member.write(name, PROJECT[name])
    action = member.own_action("import util\ndef run(spec, context): return {'word': util.WORD}")
    with cluster.closed():
        line = member.submit(*words_of("python train.py"), "cluster=slurm", "resources.nodes=2")
        own = member.submit(action, "cluster=slurm")
        member.write("util.py", "WORD = 'new'")
        (member.cwd / "train.py").unlink()
    assert [member.wait(run)["state"] for run in (line, own)] == ["completed"] * 2
    assert all_logs(line).count("ran old top-data") == 2
    assert result(own) == {"word": "old"}

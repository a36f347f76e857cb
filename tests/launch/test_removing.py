import json
import shutil

import pytest

from batchyard.cli.reporting import print_report
from batchyard.launch.control.ranking import best_of
from batchyard.launch.control.summary import show_ends
from batchyard.launch.status import statuses
from batchyard.runs import files, processes
from batchyard.spec.errors import Refused
from batchyard.spec.paths import SITE_VARIABLE

from support.records import write_run

pytestmark = pytest.mark.slow


@pytest.fixture
def trained(user, planned, tiny_model):
    """Writes a run of training with a model and a checkpoint."""

    def write(name, *words, loss=1.0, model=tiny_model, **options):
        (spec,) = planned("experiment=mt-train", f"model.name={model}", *words)
        run = write_run(user, name, spec, {"eval_loss": loss, "eval_tokens": 9, "steps": 5}, **options)
        shutil.copytree(tiny_model, run.model_dir)
        user.write(run.checkpoints_dir / "checkpoint-5/optimizer.pt", "x" * 1000)
        user.write(run.validation_file, '{"source": "a", "target": "b"}\n')
        run.rename("sweep")
        return run

    return write


def with_weights(*runs):
    return [run.model_dir.exists() or run.checkpoints_dir.exists() for run in runs]


def test_remove_lists_first_and_then_takes_only_what_was_named(cli, trained, user):
    one, other = trained("one"), trained("other")
    outside = user.write("mine/keep.txt", "mine")
    (one.dir / "link").symlink_to(outside.parent)
    size = sum(path.lstat().st_size for path in one.dir.rglob("*") if path.is_symlink() or path.is_file())
    assert f"remove {one.id} --yes" in cli("remove", one.id).stdout
    assert [(row["bytes"], row["removed"]) for row in json.loads(cli("remove", one.id, "--json").stdout)] == [
        (size, False)
    ]
    assert with_weights(one, other) == [True, True]
    assert json.loads(cli("remove", one.id, "--yes", "--json").stdout)[0]["bytes"] == size
    assert [path.name for path in one.dir.parent.iterdir()] == [other.id]
    assert outside.read_text() == "mine" and with_weights(other) == [True]


def test_weights_go_and_results_stay(cli, trained):
    run = trained("one", loss=1.5)
    cli("remove", run.id, "--weights", "--yes")
    assert with_weights(run) == [False]
    assert json.loads(cli("report", "--json").stdout)[0]["eval_loss"] == 1.5
    assert "fresh=true" in cli("experiment=mt-eval", f"model.name={run.id}", status=2).stderr
    assert "Nothing to remove" in cli("remove", run.id, "--weights").stdout


@pytest.mark.parametrize("link", ["model", ""])
@pytest.mark.parametrize("mode", [["--weights"], []])
def test_what_a_link_leads_to_is_never_removed(cli, trained, user, link, mode):
    run = trained("one")
    moved = (run.dir / link).rename(user.cwd / "elsewhere")
    (run.dir / link).symlink_to(moved)
    before = set(moved.rglob("*"))
    cli("remove", run.id, *mode, "--yes")
    assert set(moved.rglob("*")) == before


def test_keep_best_keeps_the_winner_and_what_it_cannot_rank(cli, trained):
    runs = [trained("a", loss=2.0), trained("b", loss=1.0), trained("c", failure="nan"), trained("d", loss=None)]
    assert f"Keeping {runs[1].id}, with the best eval_loss" in cli("remove", "sweep", "--keep-best=eval_loss").stdout
    assert "no completed run" in cli("remove", "sweep", "--keep-best=chrf", "--yes", status=2).stderr
    assert "eval_loss" in cli("remove", "sweep", "--keep-best=evalloss", "--yes", status=2).stderr
    cli("remove", "sweep", "--keep-best=eval_loss", "--yes")
    assert with_weights(*runs) == [False, True, False, True]


def test_keep_best_refuses_runs_that_were_scored_on_other_data(cli, trained, user):
    runs = [trained("a"), trained("b")]
    user.write(runs[1].validation_file, '{"source": "c", "target": "d"}\n')
    assert "same test set" in cli("remove", "sweep", "--keep-best=eval_loss", "--yes", status=2).stderr
    assert with_weights(*runs) == [True, True]


def test_runs_are_not_ranked_by_losses_that_are_defined_differently(cli, planned, user, tiny_model):
    for number, spec in enumerate(planned("action=preference", f"model.name={tiny_model}", "preference.beta=0.1,0.5")):
        run = write_run(user, f"beta{number}", spec, {"eval_loss": 1 + number, "eval_tokens": 9})
        shutil.copytree(tiny_model, run.model_dir)
        user.write(run.validation_file, '{"source": "a", "target": "b"}\n')
        run.rename("sweep")
    assert "differ in preference.beta" in cli("remove", "sweep", "--keep-best=eval_loss", status=2).stderr
    with pytest.raises(Refused, match=r"differ in preference\.beta"):
        best_of(json.loads(cli("report", "--json").stdout), "eval_loss")


@pytest.mark.parametrize(
    ("swept", "hint"), [("trainer.seed=1,2", " --best eval_loss"), ("preference.beta=0.1,0.5", "")]
)
def test_a_sweep_at_a_site_suggests_the_best_only_if_it_has_one(
    planned, user, tiny_model, monkeypatch, capsys, swept, hint
):
    specs = planned("action=preference", f"model.name={tiny_model}", swept)
    runs = [write_run(user, f"point{n}", spec, {"eval_loss": 1 + n, "eval_tokens": 9}) for n, spec in enumerate(specs)]
    for run in runs:
        user.write(run.validation_file, '{"source": "a", "target": "b"}\n')
    monkeypatch.setenv(SITE_VARIABLE, "cluster=lumi")
    show_ends(statuses(runs), "sweep", print_report)
    assert f" fetch sweep{hint} cluster=lumi" in capsys.readouterr().out


def test_keep_best_ranks_models_by_their_evaluations(cli, trained, planned, user):
    runs = [trained("a", loss=1.0), trained("b", loss=2.0)]
    for run, chrf in zip(runs, (20.0, 30.0), strict=True):
        (spec,) = planned("experiment=mt-eval", f"model.name={run.id}")
        test = write_run(user, f"test-{chrf}", spec, {"chrf": chrf})
        user.write(test.predictions_file, '{"source": "a", "reference": "b", "hypothesis": "c"}\n')
        user.write(test.checkpoints_dir / "done-0-1.jsonl", "")
        test.rename("sweep")
    assert "no chrf" not in cli("remove", "sweep", "--keep-best=chrf", "--yes").stdout
    assert with_weights(*runs) == [False, True]
    assert planned("experiment=mt-train", "model.name=run:sweep")[0]["model"]["name"] == runs[1].id
    assert "is there already" in cli("export", "sweep", "outputs", status=2).stderr


def test_keep_best_always_leaves_a_model(cli, trained):
    runs = [trained("a", loss=1.0), trained("b", loss=2.0), trained("c", loss=3.0), trained("next", failure="nan")]
    for run, step in zip(runs, ("tune", "tune", "tune", "next"), strict=True):
        run.attempt(1).write("claim", run.latest_claim() | {"in_pipeline": True})
        run.rename(step)
    ids = [run.id for run in runs]
    # As from a shell variable that is not set.
    cli("remove", *ids, "--keep-best", "", "--yes", status=2)
    cli("remove", runs[0].id, "--weights", "--yes")
    cli("remove", *ids, "--keep-best=eval_loss", "--yes")
    assert with_weights(*runs) == [False, True, False, True]


def test_a_run_whose_weights_were_purged_does_not_win(cli, trained):
    purged, second, third = trained("a", loss=1.0), trained("b", loss=2.0), trained("c", loss=3.0)
    (purged.model_dir / "model.safetensors").unlink()
    said = cli("remove", "sweep", "--keep-best=eval_loss", "--yes").stdout
    assert with_weights(second, third) == [True, False] and f"{purged.id}, which has no whole model" in said


def test_a_checkpoint_of_a_failed_run_can_be_the_best(cli, trained, planned, user):
    diverged, other = trained("a", failure="the loss diverged"), trained("b")
    diverged.model_dir.rename(diverged.checkpoints_dir / "checkpoint-3")
    (spec,) = planned("experiment=mt-eval", f"model.name={other.id}")
    for number, (name, chrf) in enumerate(((f"{diverged.id}@3", 40.0), (other.id, 30.0))):
        test = write_run(user, f"test{number}", spec | {"model": spec["model"] | {"name": name}}, {"chrf": chrf})
        user.write(test.predictions_file, '{"source": "a", "reference": "b"}\n')
        test.rename("sweep")
    cli("remove", "sweep", "--keep-best=chrf", "--yes")
    assert with_weights(diverged, other) == [True, False]


def test_a_failed_evaluation_that_is_named_too_does_not_hold_the_weights(cli, trained, planned, user):
    run = trained("a")
    test = write_run(user, "test", planned("experiment=mt-eval", f"model.name={run.id}")[0], failure="it failed")
    cli("remove", run.id, "--weights", "--yes", status=2)
    cli("remove", run.id, test.id, "--weights", "--yes")
    assert with_weights(run) == [False]


@pytest.mark.parametrize(
    "kind", ["adapter", "adapter by a link", "unfinished", "unfinished by a link", "link", "completed"]
)
def test_what_another_run_stands_on_is_refused(cli, user, trained, tiny_model, kind):
    base, twin, needs_weights = trained("base"), trained("same-hash"), kind != "completed"
    (link := user.cwd / "best").symlink_to(base.model_dir)
    model = {"unfinished": base.id, "completed": base.id, "unfinished by a link": link}.get(kind, tiny_model)
    later = trained("later", model=model, failure="it failed" * kind.startswith("unfinished"))
    if kind.startswith("adapter"):
        path = base.model_dir if kind == "adapter" else link
        files.write_json(later.model_dir / "adapter_config.json", {"base_model_name_or_path": str(path)})
    elif kind == "link":
        (later.dir / "weights").symlink_to(base.model_dir / "model.safetensors")
    assert later.id in cli("remove", base.id, twin.id, "--yes", status=2).stderr
    cli("remove", base.id, "--weights", "--yes", status=2 * needs_weights)
    assert with_weights(base) == [needs_weights]
    cli("remove", base.id, later.id, "--yes")
    assert not (base.dir.exists() or later.dir.exists())


def test_an_active_run_is_refused(cli, trained):
    run = trained("one", failure="it failed")
    run.add_attempt(2, run.latest_claim(), {"id": "local-1", "process": processes.identify()})
    assert "Cancel it first" in cli("remove", run.id, "--weights", "--yes", status=2).stderr
    assert with_weights(run) == [True]

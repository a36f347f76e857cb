"""`baseline.name`."""

import shutil
from pathlib import Path

import pytest

from support.encoder_decoders import write_marian
from support.tiny_model import write_tiny_model
from support.user import all_logs, read_rows, result

SHORT = "generation.max_new_tokens=4"
TUNING = ("experiment=mt-train", "trainer.max_steps=2", "trainer.global_batch_size=4")


def column(run, name):
    return [row[name] for row in read_rows(run / "predictions.jsonl")]


def translated_elsewhere(run):
    before, said, _ = all_logs(run).partition(" of the baseline's ")
    return int(before.split()[-1]) if said else 0


@pytest.mark.slow
def test_a_named_baseline_is_translated_once_while_it_stays_the_same(run_here, tmp_path, tiny_model):
    other = write_tiny_model(tmp_path / "other", hidden=16)
    words = ("experiment=mt-eval", f"model.name={tiny_model}", f"baseline.name={other}", SHORT)
    first, second = run_here(*words), run_here(*words, "metrics=[chrf]")
    alone = run_here("experiment=mt-eval", f"model.name={other}", SHORT)
    assert column(first, "baseline") == column(second, "baseline") == column(alone, "hypothesis")
    assert result(second)["chrf_baseline"] == result(alone)["chrf"] != result(second)["chrf"]
    assert result(second)["cut_short_baseline"] == result(alone)["cut_short"] > 0
    assert (translated_elsewhere(first), translated_elsewhere(second)) == (0, 16)

    assert translated_elsewhere(run_here(*words, "prompt.language=hr")) == 0
    write_tiny_model(other, hidden=16, layers=1)
    changed = run_here(*words)
    assert changed != first and column(changed, "baseline") != column(first, "baseline")


def test_a_baseline_counts_in_the_id_by_its_content_and_reaches_a_follow_up(
    cli, dry_run, planned, tmp_path, tiny_model
):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    words = ("experiment=mt-eval", f"model.name={tiny_model}")
    ids = [dry_run(*words, f"baseline.name={name}")[0]["id"] for name in (tiny_model, copy, "null")]
    assert ids[0] == ids[1] != ids[2]
    _, test = planned(*TUNING, words[1], "then=mt-eval", "baseline.name=origin")
    assert test["baseline"]["name"] == "origin"
    assert "baseline.name=./gone: no such folder" in cli(*words, "baseline.name=./gone", status=2).stderr
    assert "is not a trained run" in cli(*words, "baseline.name=origin", status=2).stderr


@pytest.mark.slowest
def test_the_origin_of_a_chain_is_translated_once_for_a_sweep(user, run_here, tiny_model):
    first = run_here(*TUNING, f"model.name={tiny_model}", "trainer.learning_rate=0.003")
    sweep = (f"model.name={first.name}", "trainer.learning_rate=1e-3,2e-3,3e-3", "then=mt-eval", "baseline.name=origin")
    rows = user.json(*TUNING, *sweep, SHORT)
    runs = [Path(row["dir"]) for row in rows if row["id"].startswith("mt-eval")]
    origin = run_here("experiment=mt-eval", f"model.name={tiny_model}", f"data.path=run:{first.name}", SHORT)
    assert all(column(run, "baseline") == column(origin, "hypothesis") for run in runs)
    count = result(origin)["examples"]
    assert sorted(map(translated_elsewhere, runs)) == [0, count, count]
    parent = run_here("experiment=mt-gain", f"model.name={rows[0]['id']}", SHORT)
    assert column(parent, "baseline") != column(origin, "hypothesis")


@pytest.mark.slowest
def test_points_that_run_side_by_side_share_an_encoder_decoder_baseline(member, tmp_path, tiny_model):
    opus = write_marian(tmp_path / "opus", ["hrv", "slv"])
    words = ("experiment=mt-eval", f"model.name={tiny_model}", f"baseline.name={opus}", "data.path=sample:en-hr", SHORT)
    site = ("cluster=slurm", "resources.gpus_per_node=0", "resources.time=10m", "generation.batch_size=4")
    runs = [Path(row["dir"]) for row in member.json(*words, *site, "params.repeat=1,2,3")]
    assert [row["state"] for row in member.wait_for_all(500)] == ["completed"] * 3
    assert sum(map(translated_elsewhere, runs)) == 2 * 150
    assert column(runs[0], "baseline") == column(runs[1], "baseline") == column(runs[2], "baseline")

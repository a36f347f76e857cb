"""Another Hydra app, launched through batchyard."""

import dataclasses
import json

import pytest
import yaml

APP = """
import json, os, pathlib, hydra, helper
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

@hydra.main(version_base=None, config_path="settings", config_name="app")
def main(cfg):
    job = HydraConfig.get()
    seen = OmegaConf.to_container(cfg, resolve=True) | {"helper": helper.NAME, "dirname": job.job.override_dirname}
    seen["variable"] = os.environ.get("VARIABLE")
    pathlib.Path(job.runtime.output_dir, "seen.json").write_text(json.dumps(seen))
    return (cfg.x - 2) ** 2 / (cfg.x != 13)

if __name__ == "__main__":
    main()
"""
SETTINGS = """
defaults: [{db: small}, _self_]
x: 0
label: ${db.size}-${x}
hydra:
  searchpath: [file://more]
"""
OURS = ("-m", "hydra/launcher=batchyard", "hydra/sweeper=batchyard")


def with_app(user):
    user.main = user.write("app.py", APP)
    user.write("helper.py", "NAME = 'as submitted'")
    user.write("settings/app.yaml", SETTINGS)
    user.write("more/db/small.yaml", "size: 1")
    user.write("more/db/large.yaml", "size: 2")
    return user


def seen(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in folder.glob("*/seen.json")}


def batchyard(user):
    return type(user)(user.cwd, user.env)


def test_points_equal_hydras_own_and_run_from_a_snapshot(member, cluster):
    sweep = ("x=1,3", "db=small,large", "+extra=7")
    with_app(member).write("settings/app.yaml", SETTINGS + "  sweeper: {params: {+hydra.job.env_set.VARIABLE: set}}")
    member.run("-m", *sweep, "hydra.sweep.dir=plain")
    with cluster.closed():
        options = (
            "hydra.launcher.timeout_min=7",
            "hydra.launcher.gpus_per_node=${db.size}",
            "hydra.launcher.comment=hi",
        )
        member.run(*OURS, *sweep, *options, "hydra.sweep.dir=ours", "+hydra.sweep.mode=770")
        assert (member.cwd / "ours").stat().st_mode & 0o777 == 0o770
        asked = cluster.call("squeue", "--noheader", "--array", "--format=%j %l %b %k").splitlines()
        assert sorted(asked) == [f"app 7:00 gres:gpu:{gpus} hi" for gpus in (1, 1, 2, 2)]
        for name in ("app.py", "helper.py", "settings/app.yaml", "more/db/large.yaml"):
            member.write(name, "broken (")
    assert {row["state"] for row in batchyard(member).wait_for_all()} == {"completed"}
    assert [point["variable"] for point in seen(member.cwd / "plain").values()] == ["set"] * 4
    assert seen(member.cwd / "ours") == seen(member.cwd / "plain")


def test_a_job_that_raises_is_failed_in_slurm(member, cluster):
    with_app(member).run(*OURS, "x=13", "hydra.launcher.wait=true", status=1)
    (status,) = batchyard(member).json("status")
    assert "ZeroDivisionError" in status["reason"]
    assert cluster.final_state(status["job_id"]) == "FAILED"


def test_optuna_gets_the_results(member):
    tuning = (
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.n_jobs=2",
        "hydra.sweeper.sampler.seed=1",
    )
    with_app(member).run("-m", "hydra/launcher=batchyard", *tuning, "x=interval(-5,5)", "hydra.sweep.dir=tuned")
    tried = [point["x"] for point in seen(member.cwd / "tuned").values()]
    best = yaml.safe_load((member.cwd / "tuned/optimization_results.yaml").read_text())
    assert len(tried) == 4
    assert best["best_value"] == pytest.approx(min((x - 2) ** 2 for x in tried))


def test_every_option_of_the_submitit_launcher_is_taken():
    from hydra_plugins.batchyard_plugin.plugin import LauncherConf
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

    assert {field.name for field in dataclasses.fields(SlurmQueueConf)} <= {
        field.name for field in dataclasses.fields(LauncherConf)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("db=small,larg", "Did you mean large?"),
        ("x=1,2 y=1,2", "Could not override 'y'"),
        ("x=range(1000000)", "1,000,000 points"),
        ("hydra.launcher.cluster=marenostrum5 hydra.launcher.mem_gb=9", "marenostrum5 refuses --mem"),
        ("hydra.launcher.cluster=lumi hydra.launcher.gres=gpu:9", "at most 8 GPUs"),
    ],
)
def test_mistakes_are_refused_plainly(user, words, said):
    done = with_app(user).run(*OURS, "hydra.launcher.dry_run=true", *words.split(), status=2)
    assert said in done.stderr
    assert "Traceback" not in done.stderr

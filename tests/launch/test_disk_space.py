from batchyard.hpc_tech import storage

SIZED = "def run(spec, context): pass\ndef disk(spec): return 5000"


def test_checkpoints_that_a_run_has_need_no_more_space(user, cli, dry_run, monkeypatch):
    action = user.own_action(SIZED, "sized", "disk: sized_action:disk")
    (plan,) = dry_run(action)
    monkeypatch.setattr(storage, "free_bytes", lambda root: 3000)
    assert "[disk-space]" in cli(action, "dry_run=true", status=2).stderr
    (folder := user.root / "runs" / plan["id"] / "checkpoints/checkpoint-1/global_step1").mkdir(parents=True)
    (folder / "optimizer.pt").write_bytes(bytes(2500))
    assert "[disk-space]" not in cli(action, "dry_run=true").stderr

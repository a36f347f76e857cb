"""An action that stands for training in tests of how runs wait for each other."""

import yaml

# It notes each start in `ran`, fails while `fail-NAME` exists, and stands still while `hold-NAME` does.
_ACTION = """
import time
from pathlib import Path
from batchyard import Interrupted, RunError

def run(spec, context):
    context.should_stop()
    taken = spec.params.get("takes")
    with open("ran", "a") as file:
        file.write(f"{spec.name}\\n")
    if taken and not (context.run_dir.parent / taken / "result.json").exists():
        raise RunError("started too early")
    if Path(f"fail-{spec.name}").exists() or Path(f"fail-{spec.params.get('loss')}").exists():
        raise RunError("asked to fail")
    (context.attempt.dir / "ready").touch()
    while Path(f"hold-{spec.name}").exists():
        if context.should_stop():
            context.step_done(context.attempt.number, 9)
            context.saved(context.attempt.number)
            raise Interrupted
        time.sleep(0.05)
    return {"eval_loss": float(spec.params.get("loss", 1)), "took": taken}
"""


def write_pipeline(user, **entries):
    """Each entry is a toy run with these `params`, and any other keys under `keys`."""
    user.own_action(_ACTION, "toy")
    runs = {
        name: {"action": "toy", **params.pop("keys", {}), "params": {"is": name, **params}}
        for name, params in entries.items()
    }
    user.write("conf/experiment/chain.yaml", yaml.safe_dump({"pipeline": runs}, sort_keys=False))
    return "experiment=chain"


def ran(user):
    return (user.cwd / "ran").read_text().split()


def by_name(rows):
    found = {}
    for row in rows:
        found.setdefault(row["name"], []).append(row)
    return found

import signal

import pytest

from support.user import read_rows, result, wait_until

pytestmark = pytest.mark.slow
HELD_AFTER_TWO_BATCHES = """
import time
from batchyard.evaluation.action import evaluate

def run(spec, context):
    step_done = context.step_done

    def held(step, total):
        step_done(step, total)
        while step == 2 and context.attempt.number == 1 and not context.stop_signal:
            (context.run_dir / "held").touch()
            time.sleep(0.05)

    context.step_done = held
    return evaluate(spec, context)
"""


def test_translations_are_the_same_in_any_batches_on_any_ranks_and_after_a_kill(user, tiny_model):
    words = ("experiment=mt-eval", f"model.name={tiny_model}", "generation.max_new_tokens=6")
    whole = user.submit(*words)
    rows = read_rows(whole / "predictions.jsonl")
    assert [row["source"] for row in rows[:2]] == [
        "My sister is reading an interesting book.",
        "The train is late because of the snow.",
    ]
    assert len({row["hypothesis"] for row in rows}) > 1

    action = user.own_action(HELD_AFTER_TWO_BATCHES, extra="reads: [model, data, prompt]")
    process = user.start(*words, action, "generation.batch_size=3")
    broken = wait_until(lambda: next(user.root.glob("runs/*/held"), None)).parent
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert user.status(broken)["state"] == "interrupted"
    assert "Going on after 2 of 6 batches" in user.run("resume", broken.name, "resources.ranks_per_node=2").stdout
    assert sum(len(read_rows(path)) for path in broken.glob("checkpoints/*")) == 6
    assert read_rows(broken / "predictions.jsonl") == rows
    assert result(broken) == result(whole)

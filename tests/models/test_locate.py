import pytest

from support.user import result


@pytest.mark.slow
def test_an_adapter_finds_its_base_after_their_root_is_moved(user, run_here, tiny_model):
    train = ("experiment=mt-train", "trainer.max_steps=2", "trainer.learning_rate=1e-2")
    base = run_here(*train, f"model.name={tiny_model}")
    adapter = run_here(*train, "action=finetuning", f"model.name={base.name}")
    text = user.write("text.txt", "The ferry leaves at noon.\n")
    score = ("experiment=text-eval", f"model.name={adapter.name}", f"data.path={text}", "fresh=true")
    before = result(run_here(*score))["perplexity"]
    moved = user.root.rename(user.cwd / "moved")
    assert result(run_here(*score, f"root={moved}"))["perplexity"] == before
    merged = run_here("action=prepare", f"model.name={adapter.name}", "prepare.merge=true", f"root={moved}")
    assert result(merged)["parameters"] == result(moved / "runs" / base.name)["parameters"]

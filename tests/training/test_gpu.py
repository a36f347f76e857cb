"""What only a GPU can show."""

import pytest

from support.user import losses, read_json, result

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.fixture
def job(user, tiny_model):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    user.env["CUDA_VISIBLE_DEVICES"] = "0"
    return ("experiment=mt-train", f"model.name={tiny_model}", "trainer.max_steps=6", "trainer.learning_rate=3e-3")


@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        ("model.precision=fp32", 1e-3),
        ("model.precision=auto", 0.05),
        ("model.precision=fp16", 0.2),
        ("deepspeed=zero2", 0.05),
        ("deepspeed=zero3_offload", 0.05),
    ],
)
def test_a_gpu_gives_the_cpus_losses(user, job, words, tolerance):
    run = user.submit(*job, words)
    assert not read_json(run / "attempts/1/devices.json")[0]["device"].startswith("CPU")
    assert losses(run) == pytest.approx(losses(user.submit(*job, "resources.gpus_per_node=0")), abs=tolerance)


def test_qlora_learns_and_is_evaluated_on_a_gpu(user, job):
    trained, scored = user.json(*job, "action=finetuning", "peft=qlora", "then=mt-eval", "generation.max_new_tokens=4")
    metrics = result(user.root / "runs" / trained["id"])
    assert metrics["eval_loss"] < metrics["eval_loss_before"]
    assert scored["state"] == "completed"

"""The real training action and decoder on the fake CUDA device, at the shipped models' full size."""

import importlib.metadata
import itertools
import shutil

import pytest

from support import fakecuda

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (importlib.metadata.version("torch").endswith("+cpu") and shutil.which("g++")),
        reason="the fake device needs torch's CPU build and g++",
    ),
]
IN_CI = {("qwen3-0.6b", "DDP", "lora")}


def cases(*choices):
    return [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.slowest) for case in itertools.product(*choices)
    ]


@pytest.mark.parametrize(("model", "layout", "peft"), cases(fakecuda.SHIPPED, fakecuda.LAYOUTS, ("none", "lora")))
def test_training_takes_the_memory_that_was_estimated(model, layout, peft):
    counted = fakecuda.count_training(model, layout, peft)
    assert 0.95 <= counted["estimate_as_run_gib"] / counted["peak_gib"] <= 1.1
    assert ("_flash_attention_forward" in counted["attention"]) != model.startswith("gemma")
    assert counted["sums_locally"] or (model, layout) != ("qwen3-0.6b", "ZeRO-2")
    assert layout != "DDP" or counted["syncs_a_pass"]["all"] == 0


@pytest.mark.slowest
@pytest.mark.parametrize(("model", "has_room"), [("llama-3.2-3b", True), ("llama-3.1-8b", False)])
def test_zero2_sums_in_fp32_and_sends_once_a_step_where_memory_allows(model, has_room):
    counted = fakecuda.count_training(model, "ZeRO-2", "none")
    weights, sent = counted["parameters"] / 2**30, counted["sent_gib_a_step"]["allreduce_"]
    assert sent == pytest.approx(2 * weights * (1 if has_room else 3), rel=0.02)
    assert counted["added_in_place_gib_a_pass"]["torch.float32"] >= 3.9 * weights / (1 if has_room else 8)


@pytest.mark.parametrize("model", cases(fakecuda.SHIPPED))
def test_decoding_takes_the_memory_that_was_estimated_and_waits_once_a_token(model):
    counted = fakecuda.count("decode", model)
    assert 0.95 <= counted["estimate_as_run_gib"] / counted["peak_gib"] <= 1.1
    assert counted["syncs_a_token"]["all"] == 1

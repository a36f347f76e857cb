"""Weights that do not fill a model are never replaced by random ones."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from batchyard.models.families import FAMILIES
from batchyard.models.weight_names import find_misfit

from support.tiny_model import tiny

EVALUATE = ("experiment=text-eval", "data.path=text.txt", "data.max_length=32")


@pytest.fixture
def renamed(user, tiny_model):
    """Copies a model with each tensor under a new name, or left out for None."""
    user.write("text.txt", "The ferry leaves at noon, and it is back before the evening.\n")

    def copy(rename, source=tiny_model):
        (path,) = shutil.copytree(source, user.cwd / "copy").glob("*.safetensors")
        weights = {rename(name): tensor for name, tensor in load_file(path).items() if rename(name)}
        save_file(weights, path, metadata={"format": "pt"})
        return f"model.name={path.parent}"

    return copy


@pytest.mark.parametrize(
    ("rename", "said"),
    [
        (lambda name: f"_orig_mod.{name}", "and have _orig_mod.model.layers.0.self_attn.q_proj.weight instead"),
        (lambda name: None if "layers.1." in name else name, "lack model.layers.1.self_attn.q_proj.weight and 6 more"),
    ],
)
def test_plain_misfits_are_refused_before_the_queue(cli, renamed, rename, said):
    assert said in cli(*EVALUATE, renamed(rename), "dry_run=true", status=2).stderr


@pytest.mark.slow
def test_any_other_missing_tensor_fails_the_run(cli, renamed):
    done = cli(*EVALUATE, renamed(lambda name: None if name == "model.norm.weight" else name), status=1)
    assert "its weights lack model.norm.weight" in done.stdout


@pytest.mark.slow
def test_an_adapter_with_a_missing_tensor_fails_the_run(cli, run_here, renamed, tiny_model):
    run = run_here("experiment=mt-train", "action=finetuning", f"model.name={tiny_model}", "trainer.max_steps=1")
    assert len({path.stat().st_mode for path in (run / "model").iterdir()}) == 1
    done = cli(*EVALUATE, renamed(lambda name: None if "layers.1." in name else name, run / "model"), status=1)
    assert "does not fit its base" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*FAMILIES, "mixtral"])
def test_what_transformers_saves_passes(model_type, tmp_path):
    tiny(model_type).save_pretrained(tmp_path)
    assert find_misfit(tmp_path) is None

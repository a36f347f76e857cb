"""The estimate against peaks that AMD-LLM-Reproduce published, and against sums that are known."""

import json

import pytest
import yaml

from batchyard.hpc_tech.ranks import free_port
from batchyard.models.memory import GIB, MemorySettings, inference_bytes, pass_bytes, peak_bytes
from batchyard.models.shape import read_shape, shape_from_config
from batchyard.models.source import SAMPLES, sample_like

from support.user import REPO

LLAMA = read_shape(SAMPLES["sample:llama-2-7b"])


def test_zero3_peaks_in_the_update_as_was_measured_on_mi210s():
    layout = MemorySettings(ranks=3, micro_batch=1, length=350, zero_stage=3, recompute=True, half_gradients=True)
    assert peak_bytes(LLAMA, layout) / GIB == pytest.approx(40.34, rel=0.02)
    assert pass_bytes(LLAMA, layout) < 0.95 * peak_bytes(LLAMA, layout)


def test_a_new_token_costs_its_keys_and_values():
    shorter, longer = (inference_bytes(LLAMA, MemorySettings(1, micro_batch=8, length=100), new) for new in (1, 257))
    assert longer - shorter == 8 * 256 * 2**19


# Published sizes, in billions.
SHIPPED = {
    "aya-8b": 8.03, "gemma2-2b": 2.61, "gemma2-9b": 9.24, "llama3-3b": 3.21, "llama3-8b": 8.03, "mistral-7b": 7.25,
    "qwen3-0.6b": 0.6, "qwen3-8b": 8.19,
}  # fmt: skip
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
OTHERS = {
    "llama-70b": ((80, 8192, 28672, 64, 8, 128, 128256), {"model_type": "llama"}),
    "mixtral": ((32, 4096, 14336, 32, 8, 128, 32000), {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}),
    "qwen3-30b": ((48, 2048, 6144, 32, 4, 128, 151936), {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}),
}  # fmt: skip
LEONARDO = (
    "experiment=mt-train",
    "cluster=leonardo",
    "cluster.account=a",
    "trainer.global_batch_size=64",
    "dry_run=true",
)


def config_of(name):
    sizes, rest = OTHERS[name]
    return dict(zip(SIZES, sizes, strict=True)) | rest


def test_each_shipped_model_has_its_shape_before_it_is_downloaded():
    names = {path.stem: yaml.safe_load(path.read_text())["name"] for path in REPO.glob("conf/model/[!s]*.yaml")}
    assert {model: round(read_shape(sample_like(name)).parameters / 1e9, 2) for model, name in names.items()} == SHIPPED


def test_experts_count():
    assert [round(shape_from_config(config_of(name)).parameters / 1e9, 1) for name in ("mixtral", "qwen3-30b")] == [
        46.7,
        30.5,
    ]


def test_a_shipped_model_is_sized_on_a_laptop(cli):
    assert "With deepspeed=zero2 it needs" in cli(*LEONARDO, "model=llama3-8b", status=2).stderr
    assert "[memory]" not in cli(*LEONARDO, "model=llama3-8b", "deepspeed=zero2").stderr


@pytest.mark.parametrize(
    ("model", "settings", "refusal"),
    [
        ("qwen3-30b", "deepspeed=zero2 resources.nodes=2", "each A100 64 GB has 64"),
        ("qwen3-30b", "deepspeed=zero3 resources.nodes=8", None),
        ("llama-70b", "deepspeed=zero3_offload", "offloading needs about 1183 GiB, and each node has 482"),
        ("llama-70b", "deepspeed=zero3_offload resources.nodes=8", None),
        # Offloading would fit the GPUs, and is not advised.
        ("llama-70b", "deepspeed=zero3", "With peft=lora it needs"),
        ("mixtral", "peft=lora resources.gpus_per_node=1", "each A100 64 GB has 64"),
        ("mixtral", "peft=qlora resources.gpus_per_node=1", "each A100 64 GB has 64"),
    ],
)
def test_another_model_is_sized_from_its_config_on_the_hub(cli, tmp_path, monkeypatch, model, settings, refusal):
    def download(name, file, revision):
        (tmp_path / file).write_text(json.dumps(config_of(model)))

    def cached(name, file, revision):
        return str(tmp_path / file) if (tmp_path / file).exists() else None

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url, timeout: url)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    said = cli(*LEONARDO, "model.name=owner/model", *settings.split(), status=2 if refusal else 0).stderr
    assert refusal in said if refusal else "[memory]" not in said


def test_a_laptop_with_no_network_does_not_wait_for_the_hub(user):
    user.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    said = user.run(*LEONARDO, "model.name=owner/model").stderr
    assert "not checked: Whether the model fits" in said and "Retrying" not in said

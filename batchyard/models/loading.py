"""Load a model in a worker."""

import textwrap
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from batchyard.hpc_tech.devices import DTYPES
from batchyard.models.fusing import fuse
from batchyard.models.kernels import drop_wrong_sdpa_kernels
from batchyard.models.source import ModelSource
from batchyard.models.weight_names import MEND_WEIGHTS, lacking
from batchyard.spec.errors import RunError


def load_model(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    *,
    quantization: str | None,
    trains: bool = False,
    dequantize: bool = False,
) -> Any:
    """Load a model, with its adapter if it has one. `dequantize` keeps only the rounding of a quantization."""
    spec = source.spec.model
    name, revision = source.weights
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": spec.attention}
    if spec.random_weights:
        model = with_random_weights(transformers.AutoConfig.from_pretrained(name, revision=revision), device, options)
        model = quantized(model, quantization, device) if quantization else model
    else:
        if quantization and not source.saved_quantization:
            options["quantization_config"] = _quantizing(quantization, dtype)
        if quantization or not trains:
            # Not by way of the host's memory, which the node's ranks share. A trainer places other weights itself.
            options["device_map"] = {"": device}
        kind = transformers.AutoModelForSeq2SeqLM if source.is_encoder_decoder else transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(name, revision=revision, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise RunError(f"{name}: {lacking(missing, sorted(report['unexpected_keys']))}. {MEND_WEIGHTS}")
    # Hours of tokenizing or translating may have passed since the source was opened.
    source.verify()
    for module in model.modules():
        if hasattr(module, "compute_dtype") and isinstance(dtype, torch.dtype):
            # A copy that was saved in 4 bits would compute in the precision that it was made in.
            module.compute_dtype = dtype
        if trains and hasattr(module, "support_avx512bf16_for_cpu"):
            # On its first validation pass bitsandbytes would repack the weights, which corrupts later gradients.
            module.support_avx512bf16_for_cpu = False
    model = model.dequantize(dtype) if dequantize and quantization else model
    return _with_adapter(model, source, trains=trains) if source.base else model


def _with_adapter(model: Any, source: ModelSource, *, trains: bool) -> Any:
    from peft import PeftModel

    # PEFT would keep the base's, which may lack the end token that the adapter was taught.
    if source.folder and (source.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    try:
        return PeftModel.from_pretrained(
            model,
            source.name,
            revision=source.spec.model.revision,
            is_trainable=trains,
            # Its default is "cuda", which to safetensors is the first GPU, for every rank.
            torch_device="cpu",
            autocast_adapter_dtype=not trains or source.spec.deepspeed.config is None,
            strict_adapter_check="error",
        )
    except RuntimeError as error:
        if "Error(s) in loading" not in str(error):
            raise
        detail = textwrap.shorten(str(error).partition(":")[2], 200)
        raise RunError(f"the adapter {source.name} does not fit its base, {source.base}: {detail}") from None


def merged(adapted: Any) -> Any:
    """Merge an adapter into its base, so that the model computes what the two did."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [adapted.get_input_embeddings(), adapted.get_output_embeddings()]
    if any(isinstance(layer, BaseTunerLayer) for layer in layers):
        embedding, head = (layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer for layer in layers)
        if head.weight is embedding.weight:
            # An update of one would otherwise change the other too.
            head.weight = torch.nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
            adapted.config.tie_word_embeddings = adapted.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload(safe_merge=True)


def load_merged(source: ModelSource, dtype: torch.dtype) -> Any:
    """Load an adapter on the CPU, merged into its base.

    A QLoRA adapter was trained against the quantized base, so it is merged into those rounded weights.
    """
    return merged(load_model(source, torch.device("cpu"), dtype, quantization=source.quantization, dequantize=True))


def keep_published_settings(generation_config: Any) -> None:
    """Let a generation config be saved with flaws that it came with, such as a temperature without sampling.

    Transformers allows those only while nothing in it has changed, and training changes its tokens.
    """
    generation_config._original_object_hash = hash(generation_config)


def with_random_weights(config: Any, device: torch.device, options: dict[str, Any]) -> Any:
    if is_deepspeed_zero3_enabled():
        return transformers.AutoModelForCausalLM.from_config(config, **options)
    # Drawn once and after building, as under ZeRO-3, so that a seed gives the same weights there. A GPU draws billions
    # of numbers in a second and a CPU in minutes.
    with device, no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    model.initialize_weights()
    model.tie_weights()
    return model


def load_for_inference(source: ModelSource, device: torch.device, precision: str) -> Any:
    transformers.set_seed(source.spec.generation.seed)
    model = load_model(source, device, DTYPES[precision], quantization=source.quantization)
    if source.base and precision == "fp32" and not is_quantized(model):
        # Faster. In 16 bits or fewer, merging would round a small update away.
        model = merged(model)
    if not source.is_encoder_decoder:
        drop_wrong_sdpa_kernels(model.config, device, DTYPES[precision])
        fuse(model, device, DTYPES[precision])
    return model.eval()


def parts_beside_text(model: Any) -> dict[str, Any]:
    """Return by name the outermost modules of a multimodal model that text never reaches, such as a vision tower."""
    if model.config.get_text_config() is model.config:
        return {}
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    weights = {name: (module, set(module.parameters())) for name, module in model.named_modules()}
    unused = {name: module for name, (module, own) in weights.items() if own and used.isdisjoint(own)}
    return {name: module for name, module in unused.items() if name.rpartition(".")[0] not in unused}


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def quantized(model: Any, quantization: str, device: torch.device) -> Any:
    options = {
        "dtype": model.dtype,
        "device_map": {"": device},
        "quantization_config": _quantizing(quantization, model.dtype),
    }
    copy = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), **options)
    copy.generation_config = model.generation_config
    return copy


def _quantizing(quantization: str, dtype: torch.dtype) -> Any:
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    settings = {"load_in_4bit": True, **four_bits} if quantization == "4bit" else {"load_in_8bit": True}
    return transformers.BitsAndBytesConfig(**settings)

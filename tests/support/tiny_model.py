"""Two-layer models with random weights. The Llama on disk is written without importing torch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from .user import REPO

VOCABULARY = 512


def tiny(model_type, hidden=32):
    """A loaded model of any architecture. The import is here because it brings torch."""
    from batchyard.launch.gpu_check import tiny_models

    return tiny_models.tiny(model_type, hidden)


def write_tiny_model(folder, hidden=32, layers=2, **config):
    """Its pad token is its end token, and its tokenizer adds a BOS."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(REPO / "data_tools/samples/en-hr.tsv")], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **tokens}))

    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(kind | sizes | heads | ids | config))

    shapes = {"model.embed_tokens": (VOCABULARY, hidden), "model.norm": (hidden,)}
    block = {f"self_attn.{name}_proj": (hidden if name in "qo" else hidden // 2, hidden) for name in "qkvo"}
    block |= {
        "mlp.gate_proj": (2 * hidden, hidden),
        "mlp.up_proj": (2 * hidden, hidden),
        "mlp.down_proj": (hidden, 2 * hidden),
    }
    block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.1, shape).astype("float32") for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder

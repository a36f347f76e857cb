"""Write small random checkpoints with COMET's own classes. It runs in COMET's environment.

Its arguments are a text to learn a vocabulary from, and the folder to write in.
"""

import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(("mpi4py", "accelerate", "peft", "deepspeed")))


def write_encoder(text, folder):
    import sentencepiece
    from transformers import XLMRobertaConfig, XLMRobertaTokenizerFast

    folder.mkdir(parents=True)
    prefix = folder / "sentencepiece.bpe"
    sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=str(prefix), vocab_size=300, minloglevel=2)
    tokenizer = XLMRobertaTokenizerFast(vocab_file=f"{prefix}.model")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = XLMRobertaConfig(len(tokenizer), max_position_embeddings=514, initializer_range=0.3, **sizes)
    config.save_pretrained(folder)


def write_checkpoints(text, folder):
    import pytorch_lightning as lightning
    from comet import models
    from pytorch_lightning.core.saving import save_hparams_to_yaml

    write_encoder(text, folder / "encoder")
    kinds = {
        "comet": (models.RegressionMetric, {}),
        "cometkiwi": (models.UnifiedMetric, {"input_segments": ["mt", "src"], "word_layer": 2}),
        "xcomet": (models.XCOMETMetric, {"encoder_model": "XLM-RoBERTa", "word_layer": 2}),
    }
    for name, (kind, options) in kinds.items():
        lightning.seed_everything(0)
        encoder = {"pretrained_model": str(folder / "encoder"), "load_pretrained_weights": False}
        model = kind(hidden_sizes=[16], **encoder, **options)
        trainer = lightning.Trainer(accelerator="cpu", logger=False)
        trainer.strategy.connect(model)
        trainer.save_checkpoint(folder / name / "checkpoints/model.ckpt", weights_only=True)
        save_hparams_to_yaml(folder / name / "hparams.yaml", dict(model.hparams), use_omegaconf=False)


if __name__ == "__main__":
    write_checkpoints(sys.argv[1], Path(sys.argv[2]))

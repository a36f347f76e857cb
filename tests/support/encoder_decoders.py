"""Small encoder-decoder models with random weights, and tokenizers of the real classes."""

import io
import json

from .user import REPO

_SIZES = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "max_position_embeddings": 128, "init_std": 1.0,
}  # fmt: skip


def _pieces(folder):
    """Write a SentencePiece model, and give its path and its pieces."""
    import sentencepiece

    folder.mkdir(parents=True)
    model, text = io.BytesIO(), str(REPO / "data_tools/samples/en-hr.tsv")
    sentencepiece.SentencePieceTrainer.train(input=text, model_writer=model, vocab_size=200, minloglevel=2)
    (path := folder / "pieces.spm").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return path, [pieces.id_to_piece(number) for number in range(3, 200)]


def _numbered(folder, tokens):
    (path := folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    return str(path)


def _saved(folder, tokenizer, kind, **config):
    import transformers

    transformers.set_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **_SIZES, **config))
    if kind == "marian":
        # As OPUS-MT is published.
        model.generation_config.update(num_beams=4, bad_words_ids=[[tokenizer.pad_token_id]], max_length=128)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_marian(folder, tags=(), source_lang="en", target_lang="sla"):
    from transformers import MarianTokenizer

    path, pieces = _pieces(folder)
    tokens = ["</s>", "<unk>", *(f">>{tag}<<" for tag in tags), *pieces, "<pad>"]
    tokenizer = MarianTokenizer(str(path), str(path), _numbered(folder, tokens), None, source_lang, target_lang)
    ids = {"pad_token_id": len(tokens) - 1, "decoder_start_token_id": len(tokens) - 1, "eos_token_id": 0}
    return _saved(folder, tokenizer, "marian", vocab_size=len(tokens), **ids)


def write_nllb(folder):
    from transformers import NllbTokenizer

    letters = sorted({*(REPO / "data_tools/samples/en-hr.tsv").read_text(), "▁"} - {*" \t\n"})
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *letters]
    tokenizer = NllbTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    return _saved(folder, tokenizer, "m2m_100", vocab_size=len(tokenizer))


def write_m2m(folder):
    from transformers import M2M100Tokenizer

    path, pieces = _pieces(folder)
    tokenizer = M2M100Tokenizer(_numbered(folder, ["<s>", "<pad>", "</s>", "<unk>", *pieces]), str(path))
    return _saved(folder, tokenizer, "m2m_100", vocab_size=len(pieces) + 120)

"""Load a `tokenizer.json` with just enough of Transformers' interface to encode without a chat template."""

from pathlib import Path
from typing import Any

from batchyard.runs import files


class PlainTokenizer:
    """Stands in for `AutoTokenizer` in the checks, which Transformers' import would make seconds slower."""

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        backend = self.backend_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        named: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            named |= files.read_json(folder / name) or {}

        def token(role: str) -> tuple[str | None, int | None]:
            text = found["content"] if isinstance(found := named.get(f"{role}_token"), dict) else found
            return text, backend.token_to_id(text) if text else None

        (self.bos_token, self.bos_token_id), (self.unk_token, self.unk_token_id) = token("bos"), token("unk")
        # Some leave it to their class to name the end token. Any id counts as one token.
        self.eos_token_id = backend.get_vocab_size() if (eos := token("eos")[1]) is None else eos
        self.added_tokens_decoder = backend.get_added_tokens_decoder()

    def __call__(self, text: str, *, add_special_tokens: bool = True, **_: Any) -> dict[str, Any]:
        encoding = self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return {"input_ids": encoding.ids, "offset_mapping": encoding.offsets}

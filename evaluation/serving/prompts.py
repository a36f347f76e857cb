"""Read the prompts that are sent to a server."""

import json
from pathlib import Path
from typing import Any

from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.spec.digest import json_digest
from batchyard.spec.errors import Problem, Refused

# These sample prompts are model-written.
_SAMPLE = Path(__file__).with_name("sample_prompts.txt")
_FORMS = 'Give one prompt a line, or a .json list or .jsonl file of texts or of objects with a "prompt".'


def read_prompts(serving: ServingSpec) -> list[str]:
    path = Path(serving.prompts or _SAMPLE)

    def refusal(reason: str, fix: str = _FORMS) -> Refused:
        return Refused(Problem("serving.prompts", path, reason, fix))

    try:
        entries = _entries(path.read_text(encoding="utf-8-sig"), path.suffix.lower())
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}", "") from None
    except UnicodeDecodeError:
        raise refusal("is not UTF-8 text", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not valid JSON: {error}") from None
    if not entries or not isinstance(entries, list):
        raise refusal("holds no list of prompts")
    prompts: list[Any] = [entry.get("prompt") if isinstance(entry, dict) else entry for entry in entries]
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str) or not prompt.strip():
            raise refusal(f"entry {number} holds no prompt")
    return prompts


def _entries(text: str, suffix: str) -> Any:
    if suffix == ".json":
        content = json.loads(text)
        return content.get("prompts") if isinstance(content, dict) else content
    lines = [line for line in text.split("\n") if line.strip()]
    return list(map(json.loads, lines)) if suffix == ".jsonl" else lines


def fingerprint(prompts: list[str]) -> str:
    return json_digest(prompts, 16)

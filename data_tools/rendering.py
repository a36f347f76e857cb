"""The text of an example: its prompt, and the completion that the model learns."""

import datetime
import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Any

from batchyard.data_tools import format_1_languages
from batchyard.data_tools.examples import Example
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import RunError

# Notes to the tokenizing step, which takes them out: no token may span a CUT, and a reply within a prompt is learned.
MARK = "\ufdd0\ufdef"
CUT, REPLY_BEGINS, REPLY_ENDS = f"{MARK}|", f"{MARK}(", f"{MARK})"
_PLACEHOLDER = re.compile(r"\{(input|source_language|target_language)\}")
# Llama 3's chat template writes today's date, which would make a prompt differ from one day to the next.
_TODAY, _FIXED_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)"""), datetime.date(2024, 7, 26)

Turn = tuple[str, str]


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special and number != tokenizer.unk_token_id}


def language_names(prompt: PromptSpec, data: DataSpec) -> dict[str, str]:
    """What a planned run's prompts call its source and target language. A run of format 1 has not stored that."""
    earlier = {tag: format_1_languages.name_of(tag) for tag in (data.source_lang, data.target_lang)}
    return earlier | (prompt.language_names or {})


class Renderer:
    def __init__(self, tokenizer: Any, prompt: PromptSpec, data: DataSpec) -> None:
        self._tokenizer, self._prompt, self._data = tokenizer, prompt, data
        self._language_names = language_names(prompt, data)
        names = sorted(filter(None, (*special_tokens(tokenizer).values(), tokenizer.unk_token)), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        if (prompt.chat_template or data.task == "chat") and not tokenizer.chat_template:
            raise RunError(
                "the model has no chat template. Use an instruction-tuned one, or its tokenizer as model.tokenizer."
            )

    def render(self, example: Example) -> tuple[str, str]:
        if self._data.task == "chat":
            return self._as_chat([(role, self._as_text(content)) for role, content in example.messages])
        if self._data.task == "completion":
            # These are ready-made, so a special token in them is meant.
            turns = [("user", example.source), ("assistant", example.target)]
            return self._as_chat(turns) if self._prompt.chat_template else (example.source, example.target)

        before, _, after = self._template(example).partition("{output}")
        shots = [pair[::-1] if example.backward else pair for pair in self._prompt.shot_pairs or ()]
        exchanges = [
            (self._fill(before, source, example), self._as_text(target) + self._fill(after, source, example).rstrip())
            for source, target in (*shots, (example.source, example.target))
        ]
        if self._prompt.chat_template:
            turns = [turn for ask, answer in exchanges for turn in (("user", ask.rstrip()), ("assistant", answer))]
            return self._as_chat(turns, learn_earlier_replies=False)
        bos, text = self._tokenizer.bos_token or "", ""
        for ask, answer in exchanges[:-1]:
            text += f"{ask.removeprefix(bos) if text else ask}{answer}\n\n"
        ask, answer = exchanges[-1]
        text += ask.removeprefix(bos) if text else ask
        # Tokenizers join a space to the word after it, so it belongs to the completion.
        opening = text.rstrip(" ")
        return opening, text[len(opening) :] + answer

    def closings(self) -> set[str]:
        """What templates put after a translation, as it reads once special tokens are left out."""
        templates = (*(self._prompt.templates or ()), *(self._prompt.backward_templates or ()))
        afters = (self.special.split(template.partition("{output}")[2])[0] for template in templates)
        return {after.partition("\n")[0].strip() for after in afters} - {""}

    def _template(self, example: Example) -> str:
        """Drawn by the sentence and the seed, so that training and generation agree, in any order."""
        templates = self._prompt.backward_templates if example.backward else self._prompt.templates
        assert templates
        if len(templates) == 1:
            return templates[0]
        digest = hashlib.blake2b(f"{self._prompt.seed} {example.source}".encode(), digest_size=8).digest()
        return templates[int.from_bytes(digest) % len(templates)]

    def _fill(self, template: str, source: str, example: Example) -> str:
        codes = (self._data.source_lang, self._data.target_lang)
        languages = [self._language_names[code] for code in (codes[::-1] if example.backward else codes)]
        values = {"input": self._as_text(source), "source_language": languages[0], "target_language": languages[1]}
        # One pass, so that braces in the sentence stay text.
        return _PLACEHOLDER.sub(lambda match: values[match[1]], template)

    def _as_text(self, sentence: str) -> str:
        """A `</s>` in a sentence is four characters, and not the end token."""
        return self.special.sub(lambda match: match[0][0] + CUT + match[0][1:], sentence)

    def _as_chat(self, turns: Sequence[Turn], *, learn_earlier_replies: bool = True) -> tuple[str, str]:
        *earlier, last = turns
        if learn_earlier_replies:
            earlier = [
                (role, REPLY_BEGINS + content.strip() + REPLY_ENDS if role == "assistant" else content)
                for role, content in earlier
            ]
        if self._prompt.system and turns[0][0] != "system":
            earlier.insert(0, ("system", self._prompt.system))
        opening, whole = self._apply(earlier, asks=True), self._apply([*earlier, last], asks=False)
        reply_at = len(opening) if whole.startswith(opening) else whole.rfind(last[1].strip())
        if reply_at < 0:
            raise RunError("the model's chat template changes a reply, so that what to learn cannot be told.")
        # What follows the token that ends the turn is never generated.
        completion = whole[reply_at:]
        end = self.special.search(completion, completion.find(last[1].strip()) + len(last[1].strip()))
        return opening, completion[: end.end()] if end else completion.rstrip()

    @functools.cached_property
    def _chat_template(self) -> str:
        return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), self._tokenizer.get_chat_template())

    def _apply(self, turns: Sequence[Turn], *, asks: bool) -> str:
        from jinja2 import TemplateError

        try:
            return self._tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                tokenize=False,
                add_generation_prompt=asks,
                enable_thinking=False,
                chat_template=self._chat_template,
            )
        except TemplateError as error:
            roles = ", ".join(role for role, _ in turns)
            raise RunError(f"the model's chat template refuses the turns {roles}: {error}") from None

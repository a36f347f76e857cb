"""Render an example as text: its prompt, and the completion that the model learns."""

import hashlib
import re
from typing import Any

from batchyard.data_tools import format_1_chat, format_1_languages
from batchyard.data_tools.chat import CUT, THINK_TAG, Chat
from batchyard.data_tools.chat_template import ChatTemplate, Message, exchange
from batchyard.data_tools.examples import Example
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.spec import FORMAT_VERSION

_PLACEHOLDER = re.compile(r"\{(input|source_language|target_language)\}")
# The space that joins a completion to its prompt, which a turn does not need. Several spaces are indentation.
_JOINING_SPACE = re.compile(r"\A (?=\S)")


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special and number != tokenizer.unk_token_id}


def language_names(prompt: PromptSpec, data: DataSpec) -> dict[str, str]:
    """Return what a run's prompts call its two languages. A run of format 1 stored no names, and gets its table's."""
    earlier = {tag: format_1_languages.name_of(tag) for tag in (data.source_lang, data.target_lang)}
    return earlier | (prompt.language_names or {})


class Renderer:
    def __init__(
        self, tokenizer: Any, prompt: PromptSpec, data: DataSpec, format_version: int = FORMAT_VERSION
    ) -> None:
        self._tokenizer, self._prompt, self._data = tokenizer, prompt, data
        self._language_names = language_names(prompt, data)
        names = sorted(filter(None, (*special_tokens(tokenizer).values(), tokenizer.unk_token)), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self.task, self.shots = data.task, {tuple(pair) for pair in prompt.shot_pairs or ()}
        self._is_format_1 = format_version == 1
        if prompt.chat_template or data.task == "chat":
            self._chat = Chat(ChatTemplate(tokenizer), self.special)

    def render(self, example: Example) -> tuple[str, str]:
        if self._data.task == "chat":
            return self._as_chat([self._as_turn(one) for one in example.conversation()[0]], example)
        if self._data.task == "completion":
            # These are ready-made, so a special token in them is meant.
            if not self._prompt.chat_template:
                return example.source, example.target
            reply = example.target if self._is_format_1 else _JOINING_SPACE.sub("", example.target)
            return self._as_chat(exchange(example.source, reply), example)

        before, _, after = self._template(example).partition("{output}")
        shots = [pair[::-1] if example.backward else pair for pair in self._prompt.shot_pairs or ()]
        exchanges = [
            (self._fill(before, source, example), self._as_text(target) + self._fill(after, source, example).rstrip())
            for source, target in (*shots, (example.source, example.target))
        ]
        if self._prompt.chat_template:
            # The few-shot replies do not count in the loss.
            shown = [turn | {"weight": 0} for ask, answer in exchanges[:-1] for turn in exchange(ask.rstrip(), answer)]
            return self._as_chat([*shown, *exchange(exchanges[-1][0].rstrip(), exchanges[-1][1])], example)
        bos, text = self._tokenizer.bos_token or "", ""
        for ask, answer in exchanges[:-1]:
            text += f"{ask.removeprefix(bos) if text else ask}{answer}\n\n"
        ask, answer = exchanges[-1]
        text += ask.removeprefix(bos) if text else ask
        # Tokenizers join a space to the word after it, so it belongs to the completion.
        opening = text.rstrip(" ")
        return opening, text[len(opening) :] + answer

    def closings(self) -> set[str]:
        """Return the texts that the templates put after a translation, up to any special token or line break."""
        templates = (*(self._prompt.templates or ()), *(self._prompt.backward_templates or ()))
        afters = (self.special.split(template.partition("{output}")[2])[0] for template in templates)
        return {after.partition("\n")[0].strip() for after in afters} - {""}

    def _template(self, example: Example) -> str:
        """Choose a template by a hash of the sentence and the seed, so that training and generation agree."""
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
        """Escape the special tokens in a sentence, so that a `</s>` in it is four characters and not the end token."""
        return self.special.sub(lambda match: match[0][0] + CUT + match[0][1:], sentence)

    def _as_turn(self, turn: Message) -> Message:
        """Escape the special tokens in a turn's texts, except think tags."""

        def plain(part: str) -> str:
            return part if THINK_TAG.fullmatch(part) and not self._is_format_1 else self._as_text(part)

        keys = turn.keys() & {"content", "reasoning_content"}
        return turn | {key: "".join(map(plain, THINK_TAG.split(turn[key]))) for key in keys}

    def _as_chat(self, messages: list[Message], example: Example) -> tuple[str, str]:
        if self._prompt.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._prompt.system}, *messages]
        if self._is_format_1:
            return format_1_chat.render(self._chat.template, self.special, messages)
        return self._chat.render(messages, *example.template_inputs())

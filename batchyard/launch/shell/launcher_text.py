"""Find torchrun, `accelerate launch` and deepspeed in shell text, with their options."""

import re
from dataclasses import dataclass

from batchyard.launch.own_code.shell_text import Word, commands_in, values_of

_NAMES = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate": "accelerate",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
}
_MENTION = re.compile(r"torchrun|torch\.distributed\.|accelerate|deepspeed")
# The words that may come before a launcher's name: assignments, wrappers such as `env`, and their options.
_WRAPPER = re.compile(r"\w+=.*|python[\d.]*|exec|time|env|nohup|then|else|do|uv|run|srun|-.*|[\d$\"].*", re.S)
# Flags that take no value, and that may be followed by a script whose name does not end in `.py`.
_LAST_FLAGS = ("m", "module", "no_python")


@dataclass(frozen=True)
class Option:
    value: str | None
    words: tuple[Word, ...]


@dataclass(frozen=True)
class Launch:
    launcher: str
    # The words from the start of the command to the end of the launcher's name.
    head: tuple[Word, ...]
    # The launcher's options by name, spelt as in `nproc_per_node`.
    options: dict[str, Option]
    # The script and its arguments.
    rest: tuple[Word, ...]

    def number(self, *names: str) -> int | None:
        """Return the value of the option with one of these names, if it is written as a number."""
        values = (self.options[name].value or "" for name in names if name in self.options)
        return next((int(value) for value in values if value.isdigit()), None)


def launches_in(text: str) -> list[Launch]:
    commands = commands_in(text) if _MENTION.search(text) else ()
    return [launch for command in commands if (launch := _launch(command.words)) and launch.rest]


def _launch(words: list[Word]) -> Launch | None:
    names = [word.text.rpartition("/")[2] for word in words]
    for index, name in enumerate(names):
        if launcher := _NAMES.get(name):
            end = index + 1 + (name == "accelerate")
            if name == "accelerate" and names[index + 1 : end] != ["launch"]:
                return None
            return Launch(launcher, tuple(words[:end]), *_options(words[end:]))
        if not (_WRAPPER.fullmatch(name) or _WRAPPER.fullmatch(words[index].text)):
            break
    return None


def _options(words: list[Word]) -> tuple[dict[str, Option], tuple[Word, ...]]:
    options = {}
    while words and words[0].text.startswith("-"):
        name, equals, value = words[0].text.lstrip("-").partition("=")
        name, following = name.replace("-", "_"), words[1].text if len(words) > 1 else "-"
        is_flag = name in _LAST_FLAGS or following.startswith("-") or following.strip("'\"").endswith(".py")
        count = 1 if equals or is_flag else 2
        value = value if equals else following if count == 2 else ""
        is_plain = value and not set(value) & set("$`")
        options[name] = Option(values_of(value, {})[0] if is_plain else value or None, tuple(words[:count]))
        words = words[count:]
    return options, tuple(words)

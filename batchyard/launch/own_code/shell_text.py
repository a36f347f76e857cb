"""Split shell text into commands and words, and expand a word to its possible values, without running any of it."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from batchyard.spec.memo import remembered

# A placeholder for the part of a word that only the running shell knows.
UNKNOWN = "\x01"
_MOST_VALUES = 256
_PARENS = functools.reduce(lambda inner, _: rf"\((?:[^()]|{inner})*+\)", range(3), r"\([^()]*+\)")
_SUBSTITUTION = rf"\${_PARENS}|`[^`]*`"
_VARIABLE = r"\$\{(?:[^{}]|\{[^{}]*\})*+\}|\$(?:[A-Za-z_]\w*|[\d@*])"
_DOUBLE_QUOTED = rf'"(?:\\.|{_SUBSTITUTION}|{_VARIABLE}|[^"])*+"'
_TOKEN = re.compile(
    r"\\\n|#[^\n]*"
    r"|(?<!<)<<-?[ \t]*['\"\\]?(?P<document>\w+)['\"]?"
    r"|(?P<redirect>[\d&]?(?:>[>|&]?|<<<|<&?))"
    r"|(?P<end>\|\||[;&|()\n])"
    rf"|(?P<word>(?:\\[^\n]|'[^']*'|{_DOUBLE_QUOTED}|{_SUBSTITUTION}|{_VARIABLE}|[^\s;&|()<>\\])++)",
    re.S,
)
_EXPANDED = rf"\\.|{_SUBSTITUTION}|{_VARIABLE}"
_PIECE = re.compile(rf"({_EXPANDED}|'[^']*'|{_DOUBLE_QUOTED})", re.S)
_QUOTED_PIECE = re.compile(f"({_EXPANDED})", re.S)
_NAMED = re.compile(r"\$\{?(\w+)(?:\[0\])?(?::?[-=](.*)|:?\?.*|(%/\*))?\}?", re.S)

# Each variable has a list of possible values, since either branch of an `if` may have set it.
Variables = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Word:
    text: str
    start: int


@dataclass
class Command:
    words: list[Word] = field(default_factory=list)
    # What `<` and `>` name.
    inputs: list[Word] = field(default_factory=list)
    outputs: list[Word] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)
    ended_by: str = ""


@remembered
def commands_in(text: str) -> list[Command]:
    commands, redirect, position = [Command()], "", 0
    unread: list[tuple[Command, str]] = []
    while token := _TOKEN.search(text, position):
        command, position = commands[-1], token.end()
        if token["word"]:
            words = command.outputs if ">" in redirect else command.inputs if redirect else command.words
            words.append(Word(token["word"], token.start()))
        elif token["document"]:
            unread.append((command, token["document"]))
        elif token["end"]:
            command.ended_by = token["end"]
            commands.append(Command())
        redirect = token["redirect"] or ""
        while token["end"] == "\n" and unread:
            reader, mark = unread.pop(0)
            end = re.compile(rf"^\t*{mark}$", re.M).search(text, position)
            reader.documents.append(text[position : end.start() if end else None])
            position = end.end() if end else len(text)
    return commands


def substitutions_in(word: Word) -> list[Word]:
    """Return the text inside each `$(...)` or pair of backticks in a word."""
    found = () if word.text.startswith("'") else re.finditer(rf"(?<!\\)(?:{_SUBSTITUTION})", word.text)
    inner = ((piece[0].removeprefix("$")[1:-1], piece.end() - 1) for piece in found)
    return [Word(text, word.start + end - len(text)) for text, end in inner]


def edited(text: str, edits: Mapping[Word, str]) -> str:
    """Return the text with words replaced. Where one edit lies inside another, only the inner one is made."""
    end = len(text)
    for word in sorted(edits, key=lambda word: -word.start):
        if word.start + len(word.text) <= end:
            text, end = text[: word.start] + edits[word] + text[word.start + len(word.text) :], word.start
    return text


def values_of(word: str, variables: Variables, *, is_quoted: bool = False) -> list[str]:
    """Return a word's possible values, with its quotes removed and its variables expanded."""
    if word.startswith("~/") and not is_quoted:
        word = f"${{HOME}}{word[1:]}"
    pieces = (_QUOTED_PIECE if is_quoted else _PIECE).split(word)
    choices = [_filled_in(piece, variables) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return ["".join(parts) for parts in itertools.islice(itertools.product(*choices), _MOST_VALUES)]


def _filled_in(piece: str, variables: Variables) -> Sequence[str]:
    if piece[0] in "'\\":
        return [piece[1:].removesuffix("'") if piece[0] == "'" else piece[1:]]
    if piece[0] == '"':
        return values_of(piece[1:-1], variables, is_quoted=True)
    if piece.startswith(("$(", "`")):
        return _printed_by(piece.removeprefix("$")[1:-1], variables)
    if not (named := _NAMED.fullmatch(piece)):
        return [UNKNOWN]
    name, default, takes_folder = named.groups()
    values = variables.get(name) or ([os.environ[name]] if name in os.environ else [])
    if takes_folder:
        values = [value.rpartition("/")[0] for value in values]
    return values or (values_of(default, variables) if default is not None else [UNKNOWN])


def _printed_by(text: str, variables: Variables) -> Sequence[str]:
    """Return what a command substitution prints. Only the usual ways for a script to find its folder are known."""
    words = [word.text for word in commands_in(text)[0].words if not word.text.startswith("-")]
    match words:
        case ["pwd"]:
            return variables["PWD"]
        case ["dirname", path]:
            return [os.path.dirname(value) or "." for value in values_of(path, variables)]  # noqa: PTH120
        case ["cd" | "realpath" | "readlink", path]:
            return values_of(path, variables)
    return [UNKNOWN]

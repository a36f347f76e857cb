"""Label a table's rows with as few settings as tell them apart."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from batchyard.console.tables import Column, settings_column, short_heading
from batchyard.report.columns import plain
from batchyard.report.settings import RUN_IN_TEXT, TEMPLATES, Settings, differing

_LONGEST_TEXT, _LONGEST_LIST = 80, 40


class Labels:
    """The labels of some rows: each one's `name`, and the settings in which it differs from others of that name."""

    def __init__(self, rows: Sequence[Settings], ids: Sequence[str]) -> None:
        self._ids = [plain(one) for one in ids]
        self.names = [plain(row.get("name")) for row in rows]
        alike = defaultdict(list)
        for name, row in zip(self.names, rows, strict=True):
            alike[name].append(row)
        keys_of = {name: differing(group) for name, group in alike.items()}
        found = list(dict.fromkeys(key for keys in keys_of.values() for key in keys))
        self.notes: list[str] = []
        # Long values, and other runs' ids, are shown only where nothing else tells two rows apart.
        values = [
            {key: row[key] for key in keys_of[name] if key in row} for name, row in zip(self.names, rows, strict=True)
        ]
        long = {key for row in values for key, value in row.items() if _is_long(value)}
        shown = [
            {key: value for key, value in row.items() if key not in long and not _names_run(value)} for row in values
        ]
        for key in found:
            wider = [row | ({key: own[key]} if key in own else {}) for row, own in zip(shown, values, strict=True)]
            # A template always shows, unless the prompt's own name or language says which it is.
            before, after = (_of_prompt(one) if key == TEMPLATES else one for one in (shown, wider))
            shown = wider if self._count_distinct(after) > self._count_distinct(before) else shown
        self.keys = [key for key in found if any(key in row for row in shown)]
        self._cells = {key: self._shortened(key, [row.get(key) for row in shown]) for key in self.keys}
        self.are_enough = self._count_distinct(shown) == len(rows) and bool(self.keys or all(self.names))

    def _count_distinct(self, shown: Sequence[Settings]) -> int:
        return len({repr((name, sorted(row.items()))) for name, row in zip(self.names, shown, strict=True)})

    def _shortened(self, key: str, values: Sequence[Any]) -> list[str]:
        """Return a key's cells. Paths are shortened, and long values are numbered and written out in `notes`."""
        texts = list(map(plain, values))
        short = [plain(short_path(value)) for value in values]
        texts = short if len(set(short)) == len(set(texts)) else texts
        long = dict.fromkeys(filter(None, texts)) if any(map(_is_long, values)) else {}
        numbers = {text: f"#{number}" for number, text in enumerate(long, 1)}
        self.notes += [f"{self.heading(key)} {number} is {text}" for text, number in numbers.items()]
        return [numbers.get(text, text) for text in texts]

    def heading(self, key: str) -> str:
        return plain(short_heading(key, self.keys))

    def key_columns(self) -> list[Column]:
        return [settings_column(self.heading(key), cells) for key, cells in self._cells.items()]

    def columns(self, heading: str = "name") -> list[Column]:
        """Return the columns of names and keys, and one of ids where those do not tell the rows apart."""
        names = [Column(heading, self.names)] if any(self.names) else []
        return names + self.key_columns() + ([] if self.are_enough else [Column("id", self._ids)])

    def of(self, place: int) -> str:
        """Return a row's label as one text, with its id where another row has the same label."""
        text = self._text(place)
        is_clear = text and (self.are_enough or sum(self._text(n) == text for n in range(len(self._ids))) == 1)
        return text if is_clear else f"{text} {self._ids[place]}".strip()

    def _text(self, place: int) -> str:
        text = (f"{self.heading(key)}={cells[place]}" for key, cells in self._cells.items() if cells[place])
        return " ".join(filter(None, [self.names[place], *text]))


def short_path(value: Any) -> Any:
    """Return an absolute path without its folders, and any other value as it is."""
    if not (isinstance(value, str) and re.match(r"/\S", value)):
        return value
    path = PurePath(value)
    # These names alone would say nothing.
    return "/".join(path.parts[-2:]) if path.name == "model" or path.name.startswith("*") else path.name


def _of_prompt(rows: Sequence[Settings]) -> list[Settings]:
    return [{key: row.get(key) for key in ("prompt.name", "prompt.language", TEMPLATES)} for row in rows]


def _names_run(value: Any) -> bool:
    return bool(RUN_IN_TEXT.search(plain(value)))


def _is_long(value: Any) -> bool:
    return len(plain(short_path(value))) > (_LONGEST_TEXT if isinstance(value, str) else _LONGEST_LIST)

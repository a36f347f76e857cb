"""Ask questions in the terminal, and repeat each until its answer is valid."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchyard.console.tables import print_table

Answer = TypeVar("Answer")


def ask(question: str, read: Callable[[str], Answer], default: str = "") -> Answer:
    """Ask until `read` accepts the answer, and return what it makes of it. `read` raises ValueError to reject one."""
    while True:
        text = input(f"{question} [{default}]: " if default else f"{question}: ").strip()
        try:
            return read(text or default)
        except ValueError as error:
            print(f"  {error}")


def confirm(question: str, *, default: bool) -> bool:
    def read(text: str) -> bool:
        if text.lower() not in ("y", "yes", "n", "no"):
            raise ValueError("Answer yes or no.")
        return text.lower().startswith("y")

    return ask(question, read, "yes" if default else "no")


def selection(text: str, count: int) -> list[int]:
    """Parse a choice such as `1,3,5`, `4-8`, `all` or `none` among `count` items into zero-based indices."""
    if text.lower() in ("all", "none"):
        return list(range(count)) if text.lower() == "all" else []
    indices: list[int] = []
    for part in re.split(r"\s*,\s*|\s+", re.sub(r"\s*-\s*", "-", text)):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= count:
            raise ValueError(f"Give numbers from 1 to {count}, in a form such as 1,3,5 or 4-8, or all.")
        indices += range(first - 1, last)
    return list(dict.fromkeys(indices))


def show_menu(title: str, options: Sequence[tuple[str, ...]]) -> None:
    print(f"\n{title}")
    print_table([(f"{number:>4}", *option) for number, option in enumerate(options, 1)])


def choose_one(title: str, names: Sequence[str], default: str = "") -> int:
    """Show a menu, and return the index of the item that the user chooses by its number or its first word."""

    def read(text: str) -> int:
        for index, name in enumerate(names):
            if text.lower() in (str(index + 1), name.split()[0].lower()):
                return index
        raise ValueError(f"Give a number from 1 to {len(names)}.")

    show_menu(title, [(name,) for name in names])
    return ask("Choose one", read, str(names.index(default) + 1) if default in names else "")


def choose_some(question: str, count: int, *, may_be_none: bool = False) -> list[int]:
    """Ask for any of the `count` items of a menu that has been shown, and return their indices."""

    def read(text: str) -> list[int]:
        if not (indices := selection(text, count)) and not may_be_none:
            raise ValueError("Choose at least one.")
        return indices

    return ask(f"{question} (1,3,5 or 4-8 or all)", read, "none" if may_be_none else "")


def ask_lines(title: str, read: Callable[[str], str]) -> list[str]:
    """Ask for one answer a line until a line is empty, and return what `read` makes of each."""
    print(f"\n{title} One a line; an empty line ends them.")
    return list(iter(lambda: ask("  next", lambda text: text and read(text)), ""))

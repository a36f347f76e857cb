"""Refuse interpolations that would expand to a huge size, before OmegaConf tries to resolve them."""

import re
from typing import Any

from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.yaml_files import MOST_CHARACTERS

_MOST_VALUES, _MOST_LINKS = 20_000, 30
# The literal start of a reference's key, which may be a resolver's first argument. Anything under it may be meant.
_REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*['\"]?)?(\.*)([^\s${}:,'\"]*)")
_Place = tuple[str, ...]


def check_expansion(tree: keys.Tree) -> None:
    sizes: dict[_Place, tuple[int, int]] = {}

    def size_at(place: _Place, value: Any, links: int) -> tuple[int, int]:
        """Count the values that resolving this place visits, and the characters that it yields."""
        if place in sizes:
            return sizes[place]
        if links > _MOST_LINKS:
            raise _refusal(place, f"is at the end of over {_MOST_LINKS} interpolations in a row")
        # This ends the walk at a circular reference, which OmegaConf reports itself.
        sizes[place] = (0, 0)
        if isinstance(value, dict | list):
            inner = [size_at((*place, name), item, links) for name, item in _children(value).items()]
        else:
            targets = (_target(tree, place, *found) for found in _REFERENCE.findall(str(value)))
            inner = [(1, len(str(value))), *(size_at(*target, links + 1) for target in targets if target[0])]
        sizes[place] = values, characters = sum(size[0] for size in inner), sum(size[1] for size in inner)
        if characters > MOST_CHARACTERS or values > _MOST_VALUES + plain:
            raise _refusal(place, f"its interpolations add over {_MOST_VALUES:,} values or 20 MB of text")
        return sizes[place]

    plain = _count(tree)
    size_at((), tree, 0)


def _children(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(name): item for name, item in items}


def _count(value: Any) -> int:
    return sum(map(_count, _children(value).values())) or 1


def _target(tree: keys.Tree, origin: _Place, dots: str, key: str) -> tuple[_Place, Any]:
    """Follow a reference as far as its keys exist, and return that place and its value. The place may be empty."""
    place: _Place = ()
    value: Any = tree
    for name in (*(origin[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", key)):
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict) and name in value:
            value = value[name]
        else:
            break
        place += (name,)
    return place, value


def _refusal(place: _Place, reason: str) -> Refused:
    return Refused(Problem(".".join(place), None, reason, "Write the values out, or keep them in a file."))

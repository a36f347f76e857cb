"""Dotted keys: what the spec says about one, and reading and writing one in nested dictionaries."""

import functools
import types
import typing
from collections.abc import Collection, Iterator
from typing import Any

from batchyard.spec.actions import import_settings, listed_sections, settings_class, shipped_sections
from batchyard.spec.section import Section
from batchyard.spec.spec import Spec

Tree = dict[str, Any]


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _alternatives(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation


def _members(kind: Any, name: str) -> Iterator[Any]:
    if isinstance(kind, type) and issubclass(kind, Section):
        if name in kind.model_fields:
            yield from _alternatives(kind.model_fields[name].annotation)
    elif typing.get_origin(kind) in (dict, list):
        yield from _alternatives(typing.get_args(kind)[-1])
    elif kind is Any:
        yield Any


def types_of(key: str) -> tuple[Any, ...]:
    """Return the types that a key may hold, which are none if the spec has no such key."""
    name, _, rest = key.partition(".")
    if not name or name in Spec.model_fields:
        return _types_under(Spec, key)
    return _types_under(section, rest) if (section := settings_class(name)) else ()


@functools.cache
def _types_under(section: type[Section], key: str) -> tuple[Any, ...]:
    kinds: list[Any] = [section]
    for name in filter(None, key.split(".")):
        kinds = [member for kind in kinds for member in _members(kind, name)]
    return tuple(kinds)


def names_under(key: str) -> list[str]:
    """Return the names of the keys directly inside a section, or with an empty key those at the top level."""
    sections = (kind for kind in types_of(key) if isinstance(kind, type) and issubclass(kind, Section))
    return [name for section in sections for name in section.model_fields] + ([] if key else list(listed_sections()))


def all_keys(key: str = "") -> Iterator[str]:
    for name in names_under(key):
        child = f"{key}.{name}".lstrip(".")
        yield child
        yield from all_keys(child)


@functools.cache
def _default_of(name: str) -> Any:
    default = Spec.model_fields[name].default
    return default.model_dump() if isinstance(default, Section) else default


def defaults_of(names: Collection[str]) -> Tree:
    """Return the default of each name that is a top-level key or a shipped action's section."""
    own = {name: _default_of(name) for name in names if name in Spec.model_fields and name != "action"}
    sections = ((name, kind) for name, kind in shipped_sections().items() if name in names)
    return own | {name: import_settings(name, kind)().model_dump() for name, kind in sections}


def get(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def merged(base: Any, update: Any) -> Any:
    """Merge as Hydra does: dictionaries key by key, and all else is replaced. Neither argument is changed."""
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {name: merged(base.get(name), value) for name, value in update.items()}


def with_value(tree: Any, key: str, value: Any) -> Any:
    """Return a copy of a tree with a value merged in at a dotted key."""
    name, _, rest = key.partition(".")
    if isinstance(tree, list) and name.isdigit() and int(name) < len(tree):
        item = with_value({name: tree[int(name)]}, key, value)[name]
        return [*tree[: int(name)], item, *tree[int(name) + 1 :]]
    tree = tree if isinstance(tree, dict) else {}
    return tree | {name: with_value(tree.get(name), rest, value) if rest else merged(tree.get(name), value)}


def without(tree: Any, key: str) -> Any:
    name, _, rest = key.partition(".")
    if not isinstance(tree, dict) or name not in tree:
        return tree
    return tree | {name: without(tree[name], rest)} if rest else {k: v for k, v in tree.items() if k != name}


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of everything in a tree that is not a dictionary."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            inner = f"{key}.{name}" if key else str(name)
            yield from leaves(value, inner) if isinstance(value, dict) else ((inner, value),)
    else:
        yield key, tree

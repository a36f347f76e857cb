"""Prints keys.md from the spec's classes: `make docs`."""

import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from batchyard.spec.section import Section

# Reading the source is too slow for every command's start, so it is turned on here, before the sections are defined.
Section.model_config["use_attribute_docstrings"] = True

from batchyard.spec import keys  # noqa: E402
from batchyard.spec.actions import shipped_sections  # noqa: E402
from batchyard.spec.spec import Spec  # noqa: E402

_HEAD = """\
# Keys

Generated from the spec's classes by `make docs`. These are the defaults before any
[group](running.md#composing-a-spec) is applied; `--cfg job` prints the values of a given command. A length of time is
`90m`, `12h`, `2d` or one of Slurm's forms."""
_PLAIN = {str: "text", int: "integer", float: "number", bool: "true or false", list: "list", dict: "mapping"}


def _section_in(key: str) -> type[Section] | None:
    return next((kind for kind in keys.types_of(key) if isinstance(kind, type) and issubclass(kind, Section)), None)


def _takes(key: str) -> str:
    def words(kind: Any) -> list[str]:
        origin = typing.get_origin(kind) or kind
        if origin is typing.Literal:
            return [f"`{choice}`" for choice in typing.get_args(kind)]
        if origin is list and typing.get_origin(typing.get_args(kind)[0]) is typing.Literal:
            return [f"list of {_takes(f'{key}.0')}"]
        return [_PLAIN[origin]] if origin in _PLAIN else []

    return ", ".join(word for kind in keys.types_of(key) for word in words(kind))


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if value in (None, "", [], {}):
        return ""
    if isinstance(value, list):
        runs = [(item, len(list(same))) for item, same in itertools.groupby(value)]
        return "`[" + ", ".join(f"{item} ({count} times)" if count > 1 else str(item) for item, count in runs) + "]`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def tables(key: str, section: type[Section], seen: dict[type[Section], str]) -> Iterator[str]:
    """One for this section, and then one for each section inside it. N stands for a place in a list."""
    yield f"\n## `{key}`\n" if key else "\n## Top level\n"
    if key and section.__doc__:
        yield f"{inspect.cleandoc(section.__doc__)}\n"
    yield "| Key | Takes | Default | Meaning |\n|---|---|---|---|"
    inner = {}
    # Actions' own sections follow the top level's.
    for name in keys.names_under(key) if key else [*section.model_fields, *shipped_sections()]:
        field = section.model_fields.get(name, FieldInfo())
        child = f"{key}.{name}".lstrip(".")
        if (nested := _section_in(child)) in seen:
            yield f"| `{name}` | as `{seen[nested]}` | | {field.description} |"
        elif nested:
            inner[child], seen[nested] = nested, child
        else:
            # A table's row must be one line.
            yield " ".join(f"| `{name}` | {_takes(child)} | {_default(field)} | {field.description or ''} |".split())
            if item := _section_in(f"{child}.N"):
                inner[f"{child}.N"] = item
    for child, nested in inner.items():
        yield from tables(child, nested, seen)


if __name__ == "__main__":
    print(_HEAD, *tables("", Spec, {}), sep="\n")

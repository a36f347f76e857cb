"""Parse `KEY=VALUE` overrides by Hydra's grammar, except that the value of a text key is taken as typed."""

import dataclasses
import functools
import math
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, QuotedString, RangeSweep, Transformer
from hydra.errors import HydraException

from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.section import Section
from batchyard.spec.validation import unknown_key

DELETE = object()
_SWEEP_FUNCTION = re.compile(r"(range|choice|glob|sort|shuffle|interval|tag)\(.*\)", re.S)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_LIST = re.compile(rf"({_QUOTED})(,({_QUOTED}))*", re.S)
# Commas in these values do not make a sweep. They hold commas of their own, and only the shell line is in a run's id.
_NEVER_SPLIT = ("command.line", "cluster.sbatch.", "cluster.env.")
_SWEPT_KEY = re.compile(r"(?:sweep\.grid|sweep\.rows\.\d+|hydra\.sweeper\.params)\.\+*(.*)")
_IN_PIPELINE = re.compile(r"^pipeline\.[^.]+\.")
_OF_HYDRA = ("defaults", "hydra", "hydra.sweeper", "hydra.sweeper.params")


class Typed(str):
    """Literal text: `${...}` in it is not an interpolation."""


@dataclass(frozen=True)
class Axis:
    """A key and the values that it sweeps over. They are counted without being listed, since there may be billions."""

    key: str
    count: int
    values: Callable[[], Iterable[Any]]

    @classmethod
    def of(cls, key: str, values: list[Any]) -> "Axis":
        return cls(key, len(values), lambda: values)

    @property
    def first(self) -> Any:
        return next(iter(self.values()), None)


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def parse_override(override: str, groups: Mapping[str, list[str]]) -> Axis:
    """Parse one override, such as `KEY=1,2` or `~KEY`, into the values that its key takes."""
    key, equals, text = override.partition("=")
    if key.startswith("~"):
        if not keys.types_of(key[1:]):
            raise Refused(unknown_key(key[1:], None))
        return Axis.of(key[1:], [DELETE])
    if not equals or not re.fullmatch(r"\+{0,2}[\w-]+(\.[\w-]+)*", key):
        fix = "A command goes first, and a value with spaces needs quotes."
        raise Refused(Problem("", None, f"{override!r} is not KEY=VALUE", fix))
    return parse_value(key.lstrip("+"), text, groups)


def within_run(key: str) -> str:
    """Return `KEY` for `pipeline.NAME.KEY`, and any other key as it is."""
    return _IN_PIPELINE.sub("", key)


def parse_value(key: str, text: str, groups: Mapping[str, list[str]]) -> Axis:
    if (inner := within_run(key)) != key:
        return dataclasses.replace(parse_value(inner, text, groups), key=key)
    if re.search("[\0\ud800-\udfff]", text):
        raise Refused(Problem(key, ascii(text), "is not UTF-8 text", "Rename it, or set a UTF-8 locale."))
    if text == "null":
        return Axis.of(key, [None])
    if not _is_text(key, text, groups):
        return _parse_with_hydra(key, text, groups)
    whole = _escape_shell_text if key.startswith(_NEVER_SPLIT) else Typed
    if _QUOTED_LIST.fullmatch(text):
        return Axis.of(key, [whole(value) for value in _parse_with_hydra(key, text, groups).values()])
    if key.startswith(_NEVER_SPLIT) or os.path.lexists(text):
        return Axis.of(key, [whole(text)])
    if _SWEEP_FUNCTION.fullmatch(text):
        return _parse_with_hydra(key, text, groups)
    return Axis.of(key, [part if _has_reference(part) else Typed(part) for part in _split_at_commas(text)])


def escaped(text: str) -> str:
    """Escape text so that OmegaConf takes nothing in it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _escape_shell_text(text: str) -> str:
    """Escape shell text so that only `${params.KEY}` is interpolated, and any other `${...}` is left to the shell."""
    if len(parts := re.split(r"(\$\{params\.[\w.-]+\})", text)) == 1:
        return Typed(text)
    return "".join(part if index % 2 else escaped(part) for index, part in enumerate(parts))


def _has_reference(text: str) -> bool:
    """Tell whether text holds an interpolation.

    `${SECTION.KEY}` and `${oc.env:NAME}` are ones, and `${HOME}` is not.
    """
    return bool(re.search(r"\$\{oc\.\w+:", text)) or any(map(keys.types_of, re.findall(r"\$\{(\w+)\.", text)))


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside `${...}`."""
    return re.split(r",(?![^{}]*\})", text) if _has_reference(text) else text.split(",")


def kinds_at(key: str) -> set[Any]:
    """Return the types that a YAML file may have at this key, also inside a grid or a row. A section is a `dict`."""
    if swept := _SWEPT_KEY.fullmatch(within_run(key)):
        # A grid lists its key's values, and a row may choose none of a group's options.
        return {type(None), *(_kinds_of(swept[1]) or _kinds_of(re.sub(r"\.\d+$", "", swept[1])))}
    return {dict} if key in _OF_HYDRA else _kinds_of(key)


def _kinds_of(key: str) -> set[Any]:
    kinds = {typing.get_origin(kind) or kind for kind in keys.types_of(within_run(key))}
    return {dict if isinstance(kind, type) and issubclass(kind, Section) else kind for kind in kinds}


def _is_text(key: str, text: str, groups: Mapping[str, list[str]]) -> bool:
    if key in groups:
        return True
    kinds = set(keys.types_of(key)) - {type(None)}
    if kinds == {str} or (kinds == {str, bool} and text not in ("true", "false")):
        return True
    # A key that takes text and other types gets text, unless the value looks like one of those.
    looks_like_other = re.fullmatch(r"\[.*|\{.*|((true|false|[-+.\de]+),?)+", text, re.S) or "${" in text
    return str in kinds and not looks_like_other


def _parse_with_hydra(key: str, text: str, groups: Mapping[str, list[str]]) -> Axis:
    try:
        override = _parser().parse_override(f"key={text}")
    except HydraException as error:
        if _SWEEP_FUNCTION.fullmatch(text) or text.startswith(("{", "'", '"')):
            raise Refused(Problem(key, text, f"Hydra cannot read this: {str(error).splitlines()[0]}")) from None
        # Hydra's grammar has no place for letters such as č outside quotes.
        if text.startswith("[") and text.endswith("]"):
            items = re.findall(rf"\s*(?:{_QUOTED})|[^,]+", text[1:-1])
            return Axis.of(key, [[_unquoted(item.strip()) for item in items]])
        return Axis.of(key, [Typed(part) for part in text.split(",")])
    value = override.value()
    if isinstance(value, Glob):
        if key not in groups:
            raise Refused(Problem(key, text, "glob() chooses among a group's options, and this key is not a group"))
        return Axis.of(key, value.filter(groups[key]))
    if isinstance(value, IntervalSweep):
        raise Refused(Problem(key, text, "an interval has no points to list", "Use range() or a comma list."))
    if isinstance(value, RangeSweep):
        return Axis(key, count_points(override), override.sweep_iterator)
    values = _elements(override) if override.is_sweep_override() else [value]
    if any(isinstance(item, float) and not math.isfinite(item) for item in values):
        # An id such as 1234e567 is no number.
        values = [Typed(part) for part in text.split(",")]
    return Axis.of(key, values)


def _unquoted(item: str) -> Typed:
    return Typed(item[1:-1] if re.fullmatch(_QUOTED, item, re.S) else item)


def count_points(override: Override) -> int:
    if not isinstance(sweep := override.value(), RangeSweep):
        return len(_elements(override)) if override.is_choice_sweep() else 1
    assert sweep.start is not None and sweep.stop is not None
    return max(0, math.ceil(min((sweep.stop - sweep.start) / sweep.step, 1e18))) if sweep.step else 0


def _elements(override: Override) -> list[Any]:
    elements = override.sweep_iterator(Transformer.identity)
    return [item.text if isinstance(item, QuotedString) else Override._convert_value(item) for item in elements]

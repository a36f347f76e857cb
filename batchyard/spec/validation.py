"""Validate a composed config, and explain pydantic's errors to users."""

import difflib
import re
from typing import Any, TypeVar

from pydantic import ValidationError

from batchyard.spec import keys, trainer
from batchyard.spec.actions import ActionSpec, import_settings, settings_class, shipped_sections
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.section import Section
from batchyard.spec.settings import Settings
from batchyard.spec.spec import PlannedSpec, Spec

_Model = TypeVar("_Model", bound=Section)


def validate(tree: keys.Tree) -> tuple[Spec | None, list[Problem]]:
    """Return the spec and its problems. Bad keys are left out of it, so that later checks can report theirs too."""
    tree, problems = _with_typed_sections(tree)
    spec, found = _validated(Spec, tree)
    return spec, found + problems


def _with_typed_sections(tree: keys.Tree) -> tuple[keys.Tree, list[Problem]]:
    """Validate the sections that actions bring, each by its own class."""
    action, problems = tree.get("action"), list[Problem]()
    own = action.settings if isinstance(action, ActionSpec) else keys.get(action, "settings")
    own = own if isinstance(own, dict) else {}
    typed = {name: value for name, value in tree.items() if name in Spec.model_fields}
    for name in dict.fromkeys([*own, *tree]):
        if name in own and (hasattr(Spec, name) or name in PlannedSpec.model_fields):
            raise Refused(Problem(f"action.settings.{name}", None, "is a name that batchyard uses", "Choose another."))
        if name in typed:
            continue
        if isinstance(given := tree.get(name, {}), Settings):
            typed[name] = given
        elif kind := (name in own and import_settings(name, own[name])) or _class_of_any_spec(name):
            section, found = _validated(kind, given, name)
            problems += found
            if section is None and name in own:
                raise Refused(*problems)
            typed |= {name: section} if section else {}
        elif settings_class(name):
            problems.append(Problem(name, None, "is the section of another action", "Leave it out."))
        else:
            problems.append(_explain({"type": "extra_forbidden", "input": given, "loc": [name]}, ""))
    return typed, problems


def _class_of_any_spec(name: str) -> type[Settings] | None:
    return settings_class(name) if name in shipped_sections() else None


def _validated(kind: type[_Model], tree: Any, key: str = "") -> tuple[_Model | None, list[Problem]]:
    try:
        return kind.model_validate(tree), []
    except ValidationError as error:
        problems: dict[str, Problem] = {}
        for detail in error.errors():
            problem = _explain(detail, key)
            problems.setdefault(problem.key, problem)
    for bad in problems:
        tree = keys.without(tree, bad.removeprefix(f"{key}."))
    try:
        return kind.model_validate(tree), list(problems.values())
    except ValidationError:
        return None, list(problems.values())


def unknown_key(key: str, value: object) -> Problem:
    parent, _, name = key.rpartition(".")
    if parent == "trainer" and name in trainer.RENAMED:
        return Problem(key, value, "Transformers renamed this", f"Use trainer.{trainer.RENAMED[name]}.")
    if parent == "trainer" and name in trainer.REFUSED:
        return Problem(key, None, f"cannot be set: {trainer.REFUSED[name]}")
    return Problem(key, value, "no such key", _nearest_key(key))


def _nearest_key(key: str) -> str:
    parent, _, name = key.rpartition(".")
    siblings = {sibling: f"{parent}.{sibling}".lstrip(".") for sibling in keys.names_under(parent)}
    known = list(keys.all_keys())
    namesakes = [other for other in known if other.rpartition(".")[2] == name]
    initials = {"".join(word[0] for word in sibling.split("_")): sibling for sibling in siblings}
    guesses = [
        *([siblings[initials[name]]] if name in initials else []),
        *(other for sibling, other in siblings.items() if sibling.startswith(name)),
        *difflib.get_close_matches(key if parent else f"trainer.{key}", namesakes, n=1, cutoff=0),
        *(siblings[close] for close in difflib.get_close_matches(name, siblings, n=1, cutoff=0.7)),
        *(other for sibling, other in siblings.items() if name in sibling),
        *difflib.get_close_matches(key, known, n=1, cutoff=0.7),
    ]
    return f"Did you mean {guesses[0]}?" if guesses else nearest(name, siblings) or "See --help for the keys."


def _explain(detail: Any, section: str) -> Problem:
    kind, value, location = detail["type"], detail["input"], [str(part) for part in detail["loc"]]
    location = [section, *location] if section else location
    if kind == "extra_forbidden":
        key = ".".join(location)
        if "." in location[-1]:
            return Problem(key, value, "a YAML file takes no dotted keys", "Nest it, one level for each dot.")
        return unknown_key(*next(keys.leaves(value, key), (key, None)))
    if location[-1:] == ["[key]"]:
        return Problem(".".join(location[:-1]), None, "not a valid name", "Use letters, digits and underscores.")
    # Under a union, pydantic appends the name of the member that it tried.
    is_listed = not section or keys.types_of(section)
    while location and is_listed and not (keys.types_of(".".join(location)) and "[" not in location[-1]):
        location.pop()
    key = ".".join(location)
    if kind == "missing":
        fix = "Give action=NAME or experiment=NAME; --help lists them." if key == "action" else ""
        return Problem(key, None, "is required", fix)
    if kind == "literal_error":
        return Problem(
            key, value, "not a choice", nearest(str(value), re.findall(r"'(.*?)'", detail["ctx"]["expected"]))
        )
    if kind == "model_type" and key in ("action", "cluster", "deepspeed", "peft"):
        return Problem(key, value, "is a group", f"In an experiment, write: defaults: [{{override /{key}: {value}}}]")
    if kind == "model_type":
        return Problem(key, value, "is a section, not a value", f"Set one of: {', '.join(keys.names_under(key))}.")
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "must").partition(", unable")[0]
    return Problem(key, value, reason, f"Write it as {key}=[A,B]." if kind == "list_type" else "")

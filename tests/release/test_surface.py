"""What has been released stays. `surface.txt` only ever gains lines."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import tomllib
import typing
from pathlib import Path

import pytest

import batchyard
from batchyard.cli.commands import COMMANDS
from batchyard.cli.launch import make_parser
from batchyard.launch.compose.composer import Composer
from batchyard.spec import keys
from hydra_plugins.batchyard_plugin.plugin import LauncherConf, SweeperConf

from support.user import REPO

RELEASED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def parameters(name, function):
    """A line for each, so that one can be added. One that can be given by position has its place."""
    yield f"python {name}"
    found = [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]
    for place, parameter in enumerate(found, 1):
        where = f"parameter {place}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "parameter"
        yield f"python {name} {where} {parameter.replace(annotation=parameter.empty)}"


def python_names():
    for name in batchyard.__all__:
        value = getattr(batchyard, name)
        if inspect.isfunction(value) or value is batchyard.Problem:
            yield from parameters(name, value)
        yield f"python {name}"
    for kind in (batchyard.Cost, batchyard.Problem, batchyard.RunInfo, batchyard.RunPlan):
        members = [*typing.get_type_hints(kind), *(name for name in vars(kind) if not name.startswith("_"))]
        yield from (f"python {kind.__name__}.{member}" for member in members)
    yield from (f"python Refused.{member}" for member in vars(batchyard.Refused()))
    # Of a context, only what the manual names is public.
    table = (REPO / "docs/extending.md").read_text().partition("| `context.` |")[2].partition("\n\n")[0]
    for member in re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (.*?) \|", table, re.M))):
        value = getattr(batchyard.Context, member)
        yield from parameters(f"Context.{member}", value) if callable(value) else [f"python Context.{member}"]


def flags(name, parser):
    yield name
    for action in parser._actions:
        yield from (f"{name} {flag}" for flag in action.option_strings or [f"{action.metavar or action.dest}"])
        yield from (f"{name} {action.option_strings[-1]}={choice}" for choice in action.choices or ())


def commands():
    yield from flags("launch", make_parser())
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"batchyard.cli.commands.{name}").add_arguments(parser)
        yield from flags(f"command {name}", parser)


def config_keys(key=""):
    """N stands for a place in a list."""
    for kind in keys.types_of(key):
        if typing.get_origin(kind) is typing.Literal:
            yield from (f"key {key}={choice}" for choice in typing.get_args(kind))
        elif typing.get_origin(kind) is list:
            yield from config_keys(f"{key}.N")
    for child in (f"{key}.{name}".lstrip(".") for name in keys.names_under(key)):
        yield f"key {child}"
        yield from config_keys(child)


def surface():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    return {
        *python_names(),
        *commands(),
        *config_keys(),
        *(f"group {group}={option}" for group, options in Composer().groups.items() for option in options),
        *(f"key hydra.launcher.{field.name}" for field in dataclasses.fields(LauncherConf)),
        *(f"key hydra.sweeper.{field.name}" for field in dataclasses.fields(SweeperConf)),
        *(f"extra {name}" for name in project["optional-dependencies"]),
    }


@pytest.mark.slow
def test_nothing_is_gone_and_nothing_is_added_by_accident(cli):
    listed, offered = {line for line in RELEASED if not line.startswith(("check ", "json "))}, surface()
    assert sorted(listed - offered) == [], "Users' programs rely on these."
    assert sorted(offered - listed) == [], "Add these to surface.txt, if they are to be kept for good."


def released(kind):
    return sorted(line.removeprefix(f"{kind} ") for line in RELEASED if line.startswith(f"{kind} "))


def test_every_check_can_still_be_overruled(dry_run):
    assert "account" in released("check")
    dry_run("action=command", "command.line=true", f"skip_checks=[{','.join(released('check'))}]")


@pytest.mark.slow
def test_json_keeps_its_fields(user, cli, dry_run, tiny_model):
    """Those of `status` and `report` are held by the stored runs in test_format_1.py."""
    text = user.write("text.txt", "one two three four five\nsix seven eight nine ten\n")
    (plan,) = dry_run("action=command", "command.line=true")
    printed = {
        "plan": plan,
        "plan.cost": plan["cost"],
        "preview": json.loads(cli("preview", "experiment=mt-train", f"model.name={tiny_model}", "--json").stdout)[0],
        "score": json.loads(cli("score", text, text, "--json").stdout),
    }
    fields = {f"{name} {field}" for name, row in printed.items() for field in row}
    assert released("json") and sorted(set(released("json")) - fields) == []

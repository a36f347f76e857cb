"""`--help`, and Hydra's tab completion."""

import os
import textwrap
from typing import Any

from batchyard.cli.commands import COMMANDS, summary
from batchyard.launch.compose import sources
from batchyard.launch.compose.composer import Composer
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused

_USAGE = """\
Train, fine-tune and evaluate language models, here or on a Slurm cluster.

  batchyard KEY=VALUE...    run or submit; a comma list sweeps
  batchyard COMMAND ...     act on runs; each has its own --help

  batchyard action=training experiment=mt-train
  batchyard experiment=mt-train cluster=leonardo cluster.account=NAME trainer.learning_rate=1e-4,3e-4 dry_run=true

Options:
  --cfg job                 print the spec as planned
  --json                    print the plan or the runs' states as JSON
  --version                 print the version
  -sc install=bash          print the script for tab completion (also zsh and fish)
"""


def _paragraph(name: str, items: list[str]) -> str:
    return textwrap.fill(", ".join(items), 120, initial_indent=f"  {name:<12}", subsequent_indent=" " * 14)


def show() -> int:
    sections = {name: keys.names_under(name) for name in keys.names_under("")}
    print(_USAGE)
    print("Commands:", *(f"  {name:<12}{summary(name)}" for name in COMMANDS), sep="\n")
    print("\nGroups, as GROUP=NAME:", *(_paragraph(*group) for group in Composer().groups.items()), sep="\n")
    print("\nKeys, as SECTION.KEY=VALUE:")
    print(*(_paragraph(name, inner) for name, inner in sections.items() if inner and name != "action"), sep="\n")
    print(_paragraph("top level", [name for name, inner in sections.items() if not inner and name != "format_version"]))
    return 0


def complete(overrides: list[str]) -> int:
    """Install, uninstall or answer tab completion.

    Hydra's plugins write the shell's side. The choices come from the spec, which also knows the keys that no file sets.
    """
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.hydra import Hydra

    request, _, shell = (overrides[0] if len(overrides) == 1 else "").partition("=")
    plugins = Hydra.get_shell_to_plugin_map(ConfigLoaderImpl(sources.search_path()))
    if request not in ("install", "uninstall", "query") or shell not in plugins:
        raise Refused(Problem("", None, "-sc takes install=SHELL or uninstall=SHELL, for bash, zsh or fish"))
    plugin: Any = plugins[shell][0]
    if request != "query":
        getattr(plugin, request)()
        return 0
    line = plugin.strip_python_or_app_name(os.environ.get("COMP_LINE", "batchyard "))
    *earlier, word = line.split(" ")
    key, equals, _ = word.partition("=")
    groups = Composer().groups
    if equals:
        choices = [f"{key}={name}" for name in groups.get(key, [])]
    else:
        parent = key.rpartition(".")[0]
        names = [f"{parent}.{name}".lstrip(".") for name in keys.names_under(parent)]
        choices = [name + ("." if keys.names_under(name) else "=") for name in names]
        choices += [] if parent else [f"{group}=" for group in groups] + ([] if any(earlier) else COMMANDS)
    print(("\n" if shell == "fish" else " ").join(sorted({choice for choice in choices if choice.startswith(word)})))
    return 0

"""List the configs that the wizard offers, Primus's or batchyard's, and let the user edit a copy of one."""

import itertools
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from batchyard.cli.wizard.asking import confirm
from batchyard.console.messages import print_problems
from batchyard.launch.compose import sources
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.yaml_files import read_yaml


@dataclass(frozen=True)
class Config:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    def text(self) -> str:
        return self.path.read_text(encoding="utf-8-sig", errors="replace")

    def about(self) -> str:
        """Return the first sentence of the comment that the file starts with, or ""."""
        lines = (line for line in self.text().splitlines() if not line.startswith("# @package"))
        first = next(lines, "")
        return first.lstrip("# ").partition(". ")[0].rstrip(".") if first.startswith("#") else ""


def experiments() -> list[Config]:
    """List the shipped experiments and the user's, which replace shipped ones of the same name."""
    folders = [sources.SHIPPED_DIR, *reversed(sources.user_folders())]
    found = {path.stem: path for folder in folders for path in (folder / "experiment").glob("*.yaml")}
    return [Config(found[name]) for name in sorted(found)]


def primus_configs(checkout: Path, backend: str) -> dict[str, list[Config]]:
    """Return a backend's example configs in a Primus checkout, by the GPU that they are for."""
    found: dict[str, list[Config]] = {}
    for path in sorted((checkout / "examples" / backend / "configs").glob("*/*.yaml")):
        found.setdefault(path.parent.name, []).append(Config(path))
    return found


def edit_experiment(config: Config) -> Config:
    folder = Path("conf")
    if folder.is_dir() and folder.samefile(sources.SHIPPED_DIR):
        # In a checkout of batchyard, ./conf holds the shipped configs, so the copy goes among the user's own.
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "batchyard"
    return _edit_copy(config, config.text(), folder / "experiment")


def edit_primus_config(config: Config) -> Config:
    return _edit_copy(config, _with_parents_located(config), Path("primus-configs"))


def _with_parents_located(config: Config) -> str:
    """Return a Primus config's text with absolute paths under `extends`.

    Primus looks for those files beside the config, where a copy would not find them.
    """
    text, tree = config.text(), read_yaml(config.path)
    parents = (tree.get("extends") or []) if isinstance(tree, dict) else []
    before, key, after = text.partition("extends:")
    for parent in [parents] if isinstance(parents, str) else parents:
        after = after.replace(parent, str(config.path.parent.absolute() / parent), 1)
    return before + key + after


def _edit_copy(config: Config, text: str, folder: Path) -> Config:
    """Write `text` to a new file in `folder`, and open it in the user's editor until it is valid YAML."""
    names = (f"{config.name}-edit{number}.yaml" for number in itertools.count(1))
    copy = next(folder / name for name in names if not (folder / name).exists())
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refused(Problem("", None, f"{copy} cannot be written: {error.strerror}")) from None
    print(f"The copy is {copy}")
    while True:
        try:
            subprocess.run([*shlex.split(editor), str(copy)], check=False)
        except (OSError, ValueError):
            input(f"{editor} does not start; $EDITOR names another editor. Edit the copy elsewhere, then press Enter: ")
        try:
            read_yaml(copy)
            return Config(copy)
        except Refused as refusal:
            print_problems(refusal.problems)
            if not confirm("Edit it again?", default=True):
                raise

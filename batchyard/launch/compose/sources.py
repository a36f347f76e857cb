"""Tell Hydra where to find config groups: in the user's folders first, then in the shipped one."""

import functools
from pathlib import Path
from typing import Any

from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchyard.launch.compose.overrides import kinds_at
from batchyard.spec import keys
from batchyard.spec.actions import SHIPPED_DIR, user_folders
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import Spec
from batchyard.spec.yaml_files import read_yaml


class _GroupSource(FileConfigSource):
    """A Hydra config source that reads YAML 1.2, and never takes another app's config.yaml for batchyard's."""

    @staticmethod
    def scheme() -> str:
        return "batchyard"

    def is_config(self, config_path: str) -> bool:
        is_ours = self.provider == "batchyard" or "/" in config_path
        return is_ours and not config_path.endswith(".yml") and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        content = read_yaml(path, functools.partial(_kinds_in, config_path.partition("/")[0])) or {}
        if not isinstance(content, dict):
            raise Refused(Problem(str(path), None, "must hold keys and values"))
        if not isinstance(defaults := content.get("defaults") or [], list):
            raise Refused(Problem(str(path), None, "its defaults must be a list"))
        shipped = SHIPPED_DIR / path.relative_to(self.path)
        if self.provider == "user" and path.stem in defaults and shipped.exists():
            content, path = _extended(read_yaml(shipped), content, path.stem), shipped
        try:
            header = self._get_header_dict(path.read_text("utf-8-sig", "replace")[:512])
            config = OmegaConf.create(content)
        except (ValueError, OmegaConfBaseException) as error:
            raise Refused(Problem(str(path), None, str(error).splitlines()[0])) from None
        if config_path.startswith("experiment/"):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


def _kinds_in(group: str, key: str) -> set[Any]:
    """Return the types of a key in a group's file. The key is relative to that section, or global as in experiments."""
    return kinds_at(f"{group}.{key}") or kinds_at(key)


def _extended(shipped: keys.Tree, own: keys.Tree, name: str) -> keys.Tree:
    """Merge a user's file over the shipped file of the same name, which it asks for by listing it in `defaults`."""
    defaults = [*shipped.get("defaults", []), *(entry for entry in own["defaults"] if entry not in (name, "_self_"))]
    return keys.merged(shipped, own) | {"defaults": defaults}


def groups() -> dict[str, list[str]]:
    """Return each config group's options. Hydra's own listing resolves every path twice, which slows each start."""
    folders = [*user_folders(), SHIPPED_DIR]
    found = {path.name for folder in folders for path in folder.iterdir() if path.is_dir()}
    names = [*Spec.model_fields, *sorted(name for name in found - Spec.model_fields.keys() if keys.types_of(name))]
    return {
        group: sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})
        for group in names
        if any((folder / group).is_dir() for folder in folders)
    }


def search_path() -> ConfigSearchPathImpl:
    SourcesRegistry.instance().register(_GroupSource)
    path = ConfigSearchPathImpl()
    for folder in user_folders():
        path.append("user", f"batchyard://{folder}")
    path.append("batchyard", f"batchyard://{SHIPPED_DIR}")
    return path

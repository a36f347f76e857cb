"""List the files, models and data sets that a spec reads, and give each one's path on a site."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from batchyard.data_tools.inputs import is_hub_id, is_path
from batchyard.data_tools.readers import shards
from batchyard.hpc_tech.staging.listings import OF_VERSION
from batchyard.launch.compose.composer import Composer
from batchyard.launch.compose.pipeline import entries_of, split_pipelines
from batchyard.launch.compose.sweep import expand
from batchyard.models import adapters, locate
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.actions import settings_class
from batchyard.spec.errors import Problem, Refused, RunError, has_error
from batchyard.spec.paths import absolute
from batchyard.spec.settings import Settings
from batchyard.spec.spec import Spec
from batchyard.spec.validation import validate

_SETTINGS_KEYS = ("prompt.name", "data.sources.prompt", "data.sources.prompt.name", "deepspeed.file", "sweep.rows")
_INPUT_KEY = re.compile(
    r"model\.(name|tokenizer)|(data\.sources\.)?prompt\.examples|cluster\.software\.container\.image"
    r"|metric_models\.\w+|(data|data\.sources)\.(path|source|target|validation|exclude)"
)


def is_read_in(key: str) -> bool:
    """Tell whether a key names a small file that planning reads into the spec.

    Such files go with each submission, as code does, and need no staging.
    """
    section, _, name = key.partition(".")
    return key in _SETTINGS_KEYS or name in _settings_of(section).READ_INTO


def _is_input(key: str) -> bool:
    section, _, name = key.partition(".")
    return is_read_in(key) or bool(_INPUT_KEY.fullmatch(key)) or name in _settings_of(section).FILES


def _settings_of(section: str) -> type[Settings]:
    return Settings if section in Spec.model_fields else settings_class(section) or Settings


@dataclass(frozen=True)
class LocalInput:
    key: str
    name: str
    path: Path
    # What the name picks from a folder or an archive at `path`: a glob, or a file in the archive.
    within: str = ""
    # Whether the rest of the folder is needed too.
    is_whole: bool = False

    @property
    def _is_glob(self) -> bool:
        return bool(self.within) and not self.is_whole and self.path.is_dir()

    def has_files(self) -> bool:
        try:
            return any(self._files())
        except RunError as error:
            raise Refused(Problem(self.key, None, str(error))) from None

    def named_at(self, place: Path) -> str:
        """Return the name for a spec to use on a site that has this input at `place`."""
        return str(place / self.within)

    def rsync_arguments(self) -> tuple[list[str], list[str]]:
        """Return rsync's sources and options. For a glob, only the matching files are sent."""
        if not self._is_glob:
            return [str(self.path)], []
        return [f"{self.path.parent}/./{file.relative_to(self.path.parent)}" for file in self._files()], ["--relative"]

    def place(self, root: Root) -> Path:
        """Return its path on the site. Each version gets its own, so staging again changes nothing for a queued job."""
        stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in self._files()]
        origin = self.path / self.within if self._is_glob else self.path
        return root.staged_dir / "inputs" / _digest(origin) / _digest(stamps) / self.path.name

    def _files(self) -> Iterator[Path]:
        if self.path.is_file() or self._is_glob:
            yield from filter(Path.is_file, shards.on_disk(self.path / self.within))
            return
        for folder, folders, names in os.walk(self.path, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from filter(Path.is_file, paths)


@dataclass(frozen=True)
class HubInput:
    kind: Literal["model", "dataset"]
    name: str
    revision: str | None = None
    subset: str | None = None
    weights: bool = True

    @property
    def _folder(self) -> str:
        return f"{self.kind}s--{self.name.replace('/', '--')}"

    def place(self, hub_cache: Path) -> Path:
        """Return the path of its ref in a Hub cache: the file that holds the snapshot's commit."""
        return hub_cache / self._folder / "refs" / (self.revision or "main")

    def marks(self, hub_cache: Path) -> Path:
        """Return the folder that has a marker file for each subset that has fully arrived."""
        return hub_cache / self._folder / "subsets"

    def listing(self, hub_cache: Path) -> Path:
        """Return the path of the listing of the files that the site had when it was last staged."""
        return hub_cache / self._folder / f"{OF_VERSION}-{_digest(self.subset)}"

    def mark(self, hub_cache: Path) -> Path:
        """Return the file that is written once all of it has arrived."""
        return self.marks(hub_cache) / _digest(self.subset) if self.subset else self.place(hub_cache)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def with_names(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Return a config with each input's name replaced by `change(key, name)`. Unchanged parts are not copied."""
    if isinstance(value, dict):
        changed: Any = {name: with_names(item, change, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    elif isinstance(value, list):
        changed = [with_names(item, change, key) for item in value]
    else:
        is_name = isinstance(value, str) and _is_input(key)
        return change(key, value) if is_name else value
    return value if changed == value else changed


def specs_of(overrides: Sequence[str]) -> list[Spec]:
    """Compose and validate a command's specs. No input is looked up, since it may exist only on the site."""
    composer, specs = Composer(), []
    single, pipelines = split_pipelines(expand(overrides, composer), composer)
    trees = list(map(composer.compose, single))
    for points in pipelines:
        trees += [entry.tree for own in entries_of(points, composer).values() for entry in own]
        # The pipeline's own table of points is read on the site too.
        trees.append(keys.with_value(trees[-1], "sweep.rows", keys.get(composer.unresolved(points[0]), "sweep.rows")))
    followed = set()
    for tree in trees:
        if (then := tree.get("then")) and then not in followed:
            followed.add(then)
            follow_up = keys.without(composer.compose({"experiment": then}), "model.name")
            trees.append(follow_up | {name: tree.get(name) for name in ("cluster", "root")})
        spec, problems = validate(tree)
        if spec is None or has_error(problems):
            raise Refused(*problems)
        specs.append(spec)
    if len({(spec.cluster.name, spec.cluster.host, spec.root, str(spec.cluster.software)) for spec in specs}) > 1:
        fix = "Stage and submit them separately."
        raise Refused(Problem("", None, "The points differ in their site, root or software", fix))
    return specs


def _names(spec: Spec) -> list[tuple[str, str]]:
    found = []

    def note(key: str, name: str) -> str:
        found.append((key, name))
        return name

    with_model = (name for name, section in spec.sections.items() if section.second_model())
    sections = {*spec.action.reads, *spec.action.settings, *with_model, "cluster", "sweep"}
    sections |= {"metric_models"} if spec.learned_metrics else set()
    with_names(spec.model_dump(include=sections - ({"data"} if spec.data.random_examples else set())), note)
    return found


def local_inputs(specs: Sequence[Spec]) -> list[LocalInput]:
    """List the specs' inputs that exist on this machine. Any other path is taken to be the site's."""
    found = {}
    for key, name in {entry: None for spec in specs for entry in _names(spec)}:
        path = absolute(name)
        if key.startswith("metric_models.") and os.path.isfile(path) and len(path.parents) > 1:  # noqa: PTH113
            # A checkpoint's settings lie a folder above it.
            found[name] = LocalInput(key, name, path.parents[1], f"{path.parent.name}/{path.name}", is_whole=True)
        elif os.path.isfile(path) or (os.path.isdir(path) and not is_read_in(key)):  # noqa: PTH112, PTH113
            is_run_folder = (
                key.endswith((".name", ".tokenizer")) and (path / "spec.yaml").exists() and (path / "model").is_dir()
            )
            found[name] = LocalInput(key, name, path / "model" if is_run_folder else path)
        elif key.startswith(("data.", "prompt.examples")) and is_path(name) and not os.path.lexists(path):
            one = LocalInput(key, name, anchor := shards.anchor_of(path), str(path.relative_to(anchor)))
            found |= {name: one} if one.has_files() else {}
    return list(found.values())


def hub_inputs(specs: Sequence[Spec]) -> list[HubInput]:
    found = []
    for spec in specs:
        others = filter(None, (section.second_model() for section in spec.sections.values()))
        for model in [spec.model] * ("model" in spec.action.reads) + list(others):
            name, revision = model.name, model.revision
            if name and (folder := absolute(name)).is_dir():
                name, revision = locate.adapter_base(folder), adapters.trained_on(folder).revision
            if name and locate.is_hub_id(name):
                found.append(HubInput("model", name, revision, weights=not model.random_weights))
            if model.tokenizer and locate.is_hub_id(model.tokenizer):
                found.append(HubInput("model", model.tokenizer, weights=False))
        if "data" in spec.action.reads:
            sources = spec.data.read_sources
            named = ((source.path, source.subset) for source in sources if source.path and is_hub_id(source.path))
            found += [HubInput("dataset", path, subset=subset) for path, subset in named]
        own = (dataset for section in spec.own_sections for dataset in section.hub_datasets())
        found += [HubInput("dataset", name, revision, subset) for name, subset, revision in own]
    return list(dict.fromkeys(found))

"""The `primus` section of a spec: a Primus checkout, one of its experiment configs, and what to change in it."""

from typing import Any, Literal

from batchyard.spec.section import Text, Whole
from batchyard.spec.settings import Settings

# The folders and file endings that hold Primus's code. It writes data, logs and builds into the other folders.
_CODE: dict[str, tuple[str, ...]] = {
    "primus": (".py", ".sh", ".yaml"), "runner": (".py", ".sh", "primus-cli"), "examples": (".py", ".sh"),
    "third_party": (".py",),
}  # fmt: skip


class PrimusSpec(Settings):
    FILES = ("path",)
    READ_INTO = {"config": "content"}

    path: Text | None = None
    """A checkout of Primus with its submodules, which the nodes can reach."""
    backend: Literal["megatron", "torchtitan"] | None = None
    """The training backend. By default, the one that the config names."""
    config: Text | None = None
    """A Primus experiment file, relative to the working folder or to the checkout."""
    content: dict[str, Any] | None = None
    """The content of `config`. It is filled in when the run is planned."""
    options: dict[str, Any] = {}
    """Settings that override the config's, under Primus's own names."""
    image: Text | None = None
    """Run Primus in this image, under Docker or Podman."""
    volumes: list[Text] = []
    """Folders to mount in that container, besides the checkout and the run's folder."""
    numa_binding: bool = False
    """Pass `--numa` to Primus's launcher, for NUMA binding."""
    skip_steps: Whole | None = None
    """How many first steps the averages leave out. By default, the config's `log_avg_skip_iterations`, or 2."""

    def source_tree(self) -> tuple[str, dict[str, tuple[str, ...]]] | None:
        """Return the checkout and all its code files. Primus's configs choose its modules, so any of them may run."""
        return (self.path, _CODE) if self.path else None

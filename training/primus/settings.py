"""A Primus checkout, one of its experiment configs, and what to change in it."""

from typing import Any, Literal

from batchyard.spec.section import Text, Whole
from batchyard.spec.settings import Settings

# Primus writes its data, logs and builds into other folders of its checkout.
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
    """Unset, the config's."""
    config: Text | None = None
    """One of its experiment files, from the working folder or from the checkout."""
    content: dict[str, Any] | None = None
    """That file, read when the run is planned."""
    options: dict[str, Any] = {}
    """Overrides, by Primus's names."""
    image: Text | None = None
    """Run Primus in this image, under Docker or Podman."""
    volumes: list[Text] = []
    """Folders for that container, besides the checkout and the run's."""
    numa_binding: bool = False
    """Primus's `--numa`."""
    skip_steps: Whole | None = None
    """Left out of the averages. Unset, the config's `log_avg_skip_iterations`, or 2."""

    def source_tree(self) -> tuple[str, dict[str, tuple[str, ...]]] | None:
        """Primus picks its modules by its configs, so all of them count."""
        return (self.path, _CODE) if self.path else None

"""The line that `action=command` runs."""

from batchyard.spec.section import Text
from batchyard.spec.settings import Settings


class CommandSpec(Settings):
    line: Text | None = None
    """What bash runs on every rank."""

    def shell_line(self) -> str | None:
        return self.line

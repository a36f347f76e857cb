"""Remove what is private from a run's settings: folders, user names, accounts and credentials."""

import re
from pathlib import PurePath
from typing import Any

from batchyard.runs.folder import Run
from batchyard.spec.secrets import is_credential
from batchyard.spec.spec import PlannedSpec

# A path inside a longer text, such as a shell line. It does not match the slashes of a URL.
_PATH = re.compile(r"(?<![\w/:.<}*-])(?:~\w*)?(?:/[^\s/'\"=,:;<>|]+){2,}/?")
# These keys hold text that the model was shown, so they are published unchanged.
_TEXTS = ("templates", "backward_templates", "shot_pairs", "system")


class Redactor:
    """A function that takes a value of a run's spec, and its key, and returns the value as it may be published."""

    def __init__(self, run: Run, spec: PlannedSpec) -> None:
        self._users = {claim["user"] for attempt in run.attempts() if (claim := attempt.claim())}
        accounts = {spec.cluster.account, *(getattr(section, "account", None) for section in spec.sections.values())}
        self._accounts = [account for account in accounts if account]

    def __call__(self, value: Any, key: str = "") -> Any:
        name = key.rpartition(".")[2]
        if isinstance(value, dict):
            return {inner: self(own, inner) for inner, own in value.items()}
        if isinstance(value, list):
            return [self(own, key) for own in value]
        if not isinstance(value, str) or name in _TEXTS:
            return value
        if is_credential(name, value):
            return "SECRET"
        # Take the whole value as one path, since a file name may have spaces. With several paths it is a shell line.
        is_path = value.startswith(("/", "~")) and len(_PATH.findall(value)) < 2
        text = self._file_name(value) if is_path else _PATH.sub(lambda found: self._file_name(found[0]), value)
        for account in self._accounts:
            text = re.sub(rf"(?<![^\W_]){re.escape(account)}(?![^\W_])", "ACCOUNT", text, flags=re.I)
        return text

    def _file_name(self, path: str) -> str:
        return "USER" if (name := PurePath(path).name) in self._users else name

"""A run's settings without what is private: folders, accounts and credentials."""

import re
from pathlib import PurePath
from typing import Any

from batchyard.runs.folder import Run
from batchyard.spec.secrets import is_credential
from batchyard.spec.spec import PlannedSpec

# Within a longer text, such as a shell line. A URL's slashes are not those of a path.
_PATH = re.compile(r"(?<![\w/:.<}*-])(?:~\w*)?(?:/[^\s/'\"=,:;<>|]+){2,}/?")
# These are what the model was shown, word for word.
_TEXTS = ("templates", "backward_templates", "shot_pairs", "system")


class Public:
    """Called with a value and its key, it gives what may be published of it."""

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
        # A file's own name may have spaces, and a shell line may begin with a path.
        is_path = value.startswith(("/", "~")) and len(_PATH.findall(value)) < 2
        text = self._file_name(value) if is_path else _PATH.sub(lambda found: self._file_name(found[0]), value)
        for account in self._accounts:
            text = re.sub(rf"(?<![^\W_]){re.escape(account)}(?![^\W_])", "ACCOUNT", text, flags=re.I)
        return text

    def _file_name(self, path: str) -> str:
        return "USER" if (name := PurePath(path).name) in self._users else name

"""Look up tasks in the harness's index. It runs in the harness's environment, and imports nothing of batchyard's.

Its argument is a request as JSON, and the last line that it prints is the answer. No data is loaded.
"""

import difflib
import json
import sys
from collections.abc import Iterator
from typing import Any


def _configs(member: Any, index: dict[str, Any], given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config of each task under a task, tag or group, with the dataset settings that its groups give it.

    Raises `KeyError` for a name that is not in the index.
    """
    own = member if isinstance(member, dict) else {}
    name: Any = own.get("group") or own.get("task") if own else member
    entry = index.get(name) if own else index[name]
    if entry and entry.kind.name == "TAG":
        members, config = sorted(entry.tags), given
    else:
        config = ((entry and entry.cfg) or {}) | own | given
        members = config["task"] if isinstance(config.get("task"), list) else []
        if not members:
            yield config | {"task": name}
    for one in members:
        yield from _configs(one, index, {key: value for key, value in config.items() if key.startswith("dataset_")})


def _answer(names: list[str], include_path: str | None, *, with_defaults: bool) -> dict[str, Any]:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=include_path, include_defaults=with_defaults)
    tasks, unknown = [], {}
    for name in names:
        try:
            # Only the whole index tells what a pattern matches.
            matches = manager.match_tasks([name]) if with_defaults else []
            tasks += [config for one in matches or [name] for config in _configs(one, manager.task_index, {})]
        except KeyError as error:
            unknown[error.args[0]] = difflib.get_close_matches(error.args[0], manager.all_tasks, n=3)
    kept = ("task", "dataset_path", "dataset_name", "dataset_kwargs", "unsafe_code")
    return {"tasks": [{key: task[key] for key in kept if key in task} for task in tasks], "unknown": unknown}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    # Try the user's own tasks first: they take precedence, and the harness's own take many seconds to index.
    answer = _answer(*request, with_defaults=False)
    print(json.dumps(_answer(*request, with_defaults=True) if answer["unknown"] else answer, default=str))

"""Answer, on a site, one request that `launch/remote/link.py` has sent from the user's own machine."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from batchyard import cli


def main() -> int:
    request = json.loads(sys.stdin.readline())
    os.environ.update(request["env"])
    threading.Thread(target=_end_with_connection, daemon=True).start()
    return cli.guarded(lambda: _answer(request))


def _answer(request: dict[str, Any]) -> int:
    # Only a request that starts jobs has this.
    if "overruled" in request:
        from batchyard.launch.remote import work_folder
        from batchyard.runs.folder import Root

        work_folder.update(Path(sys.argv[0]), Path.cwd(), Root.locate(), overruled=request["overruled"])
    return cli.main(request["arguments"]) if "arguments" in request else _plan_and_run(request)


def _end_with_connection() -> None:
    """Interrupt this process when the ssh connection closes, so that no waiting command stays on the login node."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def _plan_and_run(request: dict[str, Any]) -> int:
    from batchyard.cli.launch import run_plan
    from batchyard.launch.compose.composer import Composer, Point
    from batchyard.launch.plan.planner import Planner
    from batchyard.launch.remote.hints import suggesting_stage
    from batchyard.launch.remote.inputs import with_names

    class StagedComposer(Composer):
        def compose(self, point: Point) -> Any:
            return with_names(super().compose(point), lambda key, name: self.place_of(name))

        def place_of(self, name: str) -> str:
            return request["paths"].get(name, name)

    planner = Planner(StagedComposer())
    if request["command"] == "doctor":
        from batchyard.cli.commands.doctor import diagnose

        return diagnose(planner, request["typed"], request["words"], as_json=request["json"])
    with suggesting_stage(request["typed"]):
        return run_plan(planner.plan(request["words"]), as_json=request["json"])

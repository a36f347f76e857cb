"""Find runs by the names that their user gave them."""

from batchyard.runs.folder import RUN_ID, Root, Run
from batchyard.spec.memo import remembered


def runs_named(root: Root, name: str) -> list[Run]:
    """Return the runs that have a name, or those of the latest pipeline that has it.

    Pipelines reuse names such as `tune`, so of the runs that a pipeline named, only the latest pipeline's count.
    """
    runs = {run_id: root.run(run_id) for run_id in root.run_ids()}
    named = dict.fromkeys(run for run in runs.values() if run.name() == name)
    own = [run for run in named if run.new_name() or not run.is_in_pipeline()]
    for sweep_id in reversed(root.sweep_ids()):
        sweep = root.sweep_record(sweep_id)
        submitted = [runs[run_id] for run_id in sweep["runs"] if run_id in runs]
        if sweep.get("name") == name and any(map(Run.is_in_pipeline, submitted)):
            return submitted
        # A resumption may hold only some of a pipeline's runs.
        if not sweep.get("resumes") and (found := [run for run in submitted if run in named]):
            return list(dict.fromkeys(found + own))
    return list(named)


# Planning asks several times for each point of a sweep, and each answer reads every run's name.
runs_named_once = remembered(runs_named)


def ids_meant(root: Root, name: str) -> list[str]:
    """Return the ids of the runs that have a name, or if none has it, the ids that it abbreviates."""
    named = [] if RUN_ID.fullmatch(name) else runs_named_once(root, name)
    return [run.id for run in named] or root.matching(name)

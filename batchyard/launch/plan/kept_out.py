"""Keep a pipeline's test sets out of the training data of the runs before them.

A run gets `data.exclude` only where its data shares a sentence with a test set, or cannot be searched yet. Otherwise it
stays the run that one would type by hand, and another test set does not repeat it.
"""

import atexit
import contextlib
import dataclasses
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from batchyard.console.messages import counted
from batchyard.data_tools import inputs
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.excluding import excluded_sentences
from batchyard.data_tools.sentences import Identifying
from batchyard.launch.compose.overrides import Typed
from batchyard.launch.compose.pipeline import Entry
from batchyard.launch.plan.planned import PlannedRun
from batchyard.models.overlap import tested_on, would_learn
from batchyard.runs import files
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused, RunError
from batchyard.spec.spec import PlannedSpec


class KeptOut:
    """The files to add to `data.exclude` for each training run of a pipeline, and a warning for each."""

    def __init__(self) -> None:
        self.warnings: list[Problem] = []
        # By the name of the run that trains.
        self._files: dict[str, list[str]] = {}
        self._compared: set[tuple[str, ...]] = set()

    def added_to(self, entry: Entry) -> Entry:
        """Return a pipeline's entry with the files found so far added to its `data.exclude`."""
        if not (added := self._files.get(entry.name)):
            return entry
        own = keys.get(entry.tree, "data.exclude") or []
        names = dict.fromkeys([*(own if isinstance(own, list) else [own]), *map(Typed, added)])
        return dataclasses.replace(entry, tree=keys.with_value(entry.tree, "data.exclude", list(names)))

    def find_overlaps(self, runs: Sequence[PlannedRun]) -> bool:
        """Compare each test set with the data of the runs before it. Returns whether more is now kept out."""
        by_id, before = {run.id: run for run in runs}, len(self.warnings)
        for test in (run for run in runs if run.spec.action.scores and "overlap" not in run.spec.skip_checks):
            for earlier in filter(_can_exclude, _before(test, by_id)):
                for spec in test.possible_specs:
                    # Data that cannot be read is reported by its own check.
                    with contextlib.suppress(RunError, OSError):
                        self._compare(spec, earlier)
        return len(self.warnings) > before

    def _compare(self, test: PlannedSpec, earlier: PlannedRun) -> None:
        if not (found := tested_on(test)):
            return
        tested, is_held_out = found
        key = (str(earlier.entry), *(spec.data.model_dump_json() for spec in (tested, earlier.spec)), str(is_held_out))
        if key in self._compared or (is_held_out and tested.data == earlier.spec.data):
            return
        self._compared.add(key)
        corpus = Corpus(tested.data, tested.root, split=is_held_out)
        tests = [example for example in corpus if example.held_out == is_held_out and not example.backward]
        if not tests or (shared := would_learn(earlier.spec, tests, corpus.mixture.task_of)) == 0:
            return
        sentences = sorted(set(itertools.chain.from_iterable(map(Identifying(corpus.mixture.task_of, tests), tests))))
        names = (not is_held_out and _own_files(tested, sentences, earlier.spec)) or [_written(tested, sentences)]
        known = self._files.setdefault(str(earlier.entry), [])
        if added := [name for name in names if name not in known]:
            known += added
            has = f"has {counted(shared, 'example')}" if shared else "may have examples"
            reason = f"The data of {earlier.entry} {has} that {test.name} is scored on"
            fix = f"They are kept out of it, as by data.exclude=[{','.join(known)}]."
            self.warnings.append(Problem("", None, reason, fix, "overlap", "warning"))


def _before(run: PlannedRun, by_id: Mapping[str, PlannedRun]) -> Iterator[PlannedRun]:
    ids = list(run.after)
    for run_id in ids:
        ids += [other for other in by_id[run_id].after if other not in ids]
        yield by_id[run_id]


def _can_exclude(run: PlannedRun) -> bool:
    """Return whether `data.exclude` works for a run. A user's action reads its own files, so its overlap is refused."""
    action = run.spec.action
    is_entrys_own = not run.follows and not run.spec.data.random_examples
    is_ours = action.is_shipped and not run.spec.shell_line
    return is_entrys_own and is_ours and action.trains and "data" in run.spec.fingerprints


def _own_files(tested: PlannedSpec, sentences: Sequence[str], trained: PlannedSpec) -> list[str]:
    """Return the test set's own files, if excluding them would keep every sentence out of the training run."""
    names = list(inputs.all_inputs(tested.data))
    if not all(inputs.file_of(name, tested.root).is_file() for name in names):
        return []
    try:
        search = excluded_sentences(trained.data.model_copy(update={"exclude": names}), trained.root)
    except RunError:
        return []
    return names if all(search.found_in(Example("", text), "translation") for text in sentences) else []


def _written(tested: PlannedSpec, sentences: Sequence[str]) -> str:
    """Write the sentences to a file that is named by its content. A dry run leaves the root alone."""
    text = files.as_json_lines([{"text": sentence} for sentence in sentences])
    folder = Path(tempfile.mkdtemp()) if tested.dry_run else Path(tested.root, "kept-out")
    if tested.dry_run:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            files.write_text(path, text)
    except OSError as error:
        raise Refused(Problem("root", tested.root, f"cannot be written: {error.strerror}")) from None
    return str(path)

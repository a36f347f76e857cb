"""Shard work over the ranks, and save each finished batch so that a stopped run can resume."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from batchyard.runs import files
from batchyard.runs.context import Context


def run_sharded(
    groups: Sequence[Sequence[int]],
    size: int,
    work: Callable[[list[int]], Iterator[tuple[int, Any]]],
    context: Context,
    *,
    total: int | None = None,
    done: dict[int, Any] | None = None,
) -> dict[int, Any]:
    """Run `work` on every item, sharded over the ranks, and return all results by index on every rank.

    `groups` lists the items' indices. `work` gets this rank's indices of one group, and yields each with a JSON value,
    in any order. Batches of `size` are cut from each group in its order, so they are the same on any number of ranks.
    Items that an earlier attempt saved are skipped.

    For work in several stages, give every item of every stage its own index. Pass the number of all items as `total`,
    and the previous stage's return value as `done`.
    """
    folder, rank, ranks = context.run.checkpoints_dir, context.rank, context.world_size
    folder.mkdir(exist_ok=True)
    total = total or sum(map(len, groups))
    if done is None:
        saved = [row for path in folder.glob("done-*.jsonl") if rank == 0 for row in files.read_json_lines(path)]
        done = context.peers.gather({index: value for row in saved for index, value in row})[0]
        if done and rank == 0:
            print(f"Going on after {len(done):,} of {total:,}.")
    context.resume_from(finished := len(done))

    mine: dict[int, Any] = {}
    own_file = folder / f"done-{context.attempt.number}-{rank}.jsonl"
    for group in groups:
        remaining = [index for index in group if index not in done]
        batches = [remaining[start : start + size] for start in range(0, len(remaining), size)]
        results = work([index for batch in batches[rank::ranks] for index in batch])
        for start in range(0, len(batches), ranks):
            context.stop_if_asked()
            for batch in batches[start : start + ranks][rank::ranks]:
                found = list(itertools.islice(results, len(batch)))
                files.append_json_lines(own_file, [found])
                mine |= dict(found)
            finished += sum(map(len, batches[start : start + ranks]))
            context.saved(finished, throttled=True)
            context.step_done(finished, total)
    for part in context.peers.gather(mine):
        done |= part
    return done

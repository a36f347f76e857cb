"""Share a test set's items between ranks, with each batch of results on disk as soon as it is done."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from batchyard.runs import files
from batchyard.runs.context import Context


def share_out(
    groups: Sequence[Sequence[int]],
    size: int,
    work: Callable[[list[int]], Iterator[tuple[int, Any]]],
    context: Context,
    *,
    total: int | None = None,
    done: dict[int, Any] | None = None,
) -> dict[int, Any]:
    """`work` gets this rank's indices of one group, and yields each with a JSON value, in any order.

    Batches of `size` are cut from each group in its order, so they are the same on any number of ranks.
    Work in stages numbers its items throughout: each stage gives the `total` of all, and as `done` the last result.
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

"""The CPU time and peak memory of checking a corpus before the queue, which is what a login node limits.

PYTHONPATH=tests .venv/bin/python benchmarks/data_check.py

Each corpus is a small one over and over, each pair with a number of its own. Each is submitted as `mt-train` to a test
cluster that starts no job, with nothing in the root's cache. It needs the data in ../shared, and 5 GB of disk.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support.cluster import Cluster
from support.user import SHARED_DATA, User

TATOEBA = ("tatoeba/tatoeba.hrv-eng.eng", "tatoeba/tatoeba.hrv-eng.hrv")
NTREX = ("ntrex/newstest2019-src.eng.txt", "ntrex/newstest2019-ref.hrv.txt")


def numbered(names: tuple[str, str], count: int) -> Iterator[tuple[str, str]]:
    pairs = zip(*((SHARED_DATA / name).read_text().rstrip("\n").split("\n") for name in names), strict=True)
    for number, (source, target) in zip(range(count), itertools.cycle(pairs)):
        yield f"{source} {number}", f"{target} {number}"


def write_table(folder: Path, names: tuple[str, str], count: int) -> list[str]:
    with (folder / "pairs.tsv").open("w") as file:
        file.write("en\thr\n")
        file.writelines(f"{source}\t{target}\n" for source, target in numbered(names, count))
    return ["data.path=pairs.tsv"]


def write_aligned(folder: Path, names: tuple[str, str], count: int) -> list[str]:
    for side, language in enumerate(("en", "hr")):
        with (folder / f"pairs.{language}").open("w") as file:
            file.writelines(f"{pair[side]}\n" for pair in numbered(names, count))
    return ["data.source=pairs.en", "data.target=pairs.hr"]


CORPORA = {
    "a table": (write_table, TATOEBA, 1_000_000),
    "line-aligned files": (write_aligned, TATOEBA, 1_000_000),
    "a large table": (write_table, NTREX, 19_000_000),
}

if __name__ == "__main__":
    print("| Corpus | Pairs | MB | CPU | Memory | Examples, by a dry run |\n|---|---|---|---|---|---|")
    with Cluster() as cluster, cluster.closed():
        for title, (write, names, count) in CORPORA.items():
            with tempfile.TemporaryDirectory() as folder:
                user = User(Path(folder), cluster.env)
                words = ["experiment=mt-train", "cluster=slurm", *write(user.cwd, names, count)]
                size = sum(path.stat().st_size for path in user.cwd.glob("pairs.*")) / 1e6
                process = user.start(*words)
                _, status, usage = os.wait4(process.pid, 0)
                assert status == 0, process.communicate()
                cluster.empty()
                counted = re.search(r"note: (.*?) examples", user.run(*words, "dry_run=true", "fresh=true").stderr)
                spent = f"{usage.ru_utime + usage.ru_stime:.0f} s | {usage.ru_maxrss * 1024 / 1e6:.0f} MB"
                print(f"| {title} | {count:,} | {size:,.0f} | {spent} | {counted and counted[1]} |", flush=True)

"""How `action=prepare` grows with a corpus, and what preparing again costs.

PYTHONPATH=tests .venv/bin/python benchmarks/prepare.py [PAIRS...]

The corpus is Tatoeba's pairs over and over, each with a number of its own. It needs the data in ../shared.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from support.user import SHARED_DATA, User, all_logs, result


def write_corpus(folder: Path, pairs: int) -> None:
    for language, name in (("en", "eng"), ("hr", "hrv")):
        lines = (SHARED_DATA / f"tatoeba/tatoeba.hrv-eng.{name}").read_text().rstrip("\n").split("\n")
        with (folder / language).open("w") as file:
            file.writelines(f"{line} {number}\n" for number, line in zip(range(pairs), itertools.cycle(lines)))


def timed(user: User, *words: str) -> tuple[float, float]:
    """Prepare the corpus, and return the seconds and the process's peak GB."""
    began = time.monotonic()
    process = user.start("action=prepare", "data.source=en", "data.target=hr", *words)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.communicate()
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    print("| Pairs | Tokens | Time | Peak memory | Again | As a new run |\n|---|---|---|---|---|---|")
    for pairs in map(int, sys.argv[1:] or (200_000, 2_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            user = User(Path(folder))
            del user.env["TOKENIZERS_PARALLELISM"]
            write_corpus(user.cwd, pairs)
            seconds, peak = timed(user)
            (run,) = (user.root / "runs").iterdir()
            assert "tokenizing 100/100" in all_logs(run)
            again = f"{timed(user)[0]:.1f} s | {timed(user, 'fresh=true')[0]:.1f} s"
            print(f"| {pairs:,} | {result(run)['tokens']:,} | {seconds:.0f} s | {peak:.2f} GB | {again} |", flush=True)

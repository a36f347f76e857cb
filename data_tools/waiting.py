"""Show progress while a command reads a large corpus."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

_AFTER_SECONDS, _EVERY_SECONDS = 2.0, 1.0
_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}"


@contextlib.contextmanager
def shown(doing: str, fraction: Callable[[], float]) -> Iterator[None]:
    """Show a progress bar if the block takes long. A thread draws it, so it also moves while no example comes."""
    ended = threading.Event()

    def draw() -> None:
        if ended.wait(_AFTER_SECONDS):
            return
        with tqdm(desc=doing, total=1.0, bar_format=_FORMAT, leave=False) as bar:
            while not ended.is_set():
                # The file may be closed just as its position is asked for.
                with contextlib.suppress(ValueError):
                    bar.n = min(fraction(), 1)
                bar.refresh()
                ended.wait(_EVERY_SECONDS)

    (thread := threading.Thread(target=draw, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

"""Keep libraries from importing packages that a run does not use."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Result = TypeVar("_Result")


@contextlib.contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Make these packages look uninstalled inside the `with` block, unless they are already imported."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def call_without_torch(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a function that imports Transformers, without the slow import of torch that this would cause."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    if "transformers" in sys.modules:
        return function(*arguments)
    # In a child process, because a Transformers that was imported without torch never finds it later.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_with_torch_hidden, function, *arguments).result()


def _with_torch_hidden(function: Callable[..., _Result], *arguments: Any) -> _Result:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    with hidden("torch"):
        return function(*arguments)

"""Cache what is read during one command, one call from Python or one attempt, and no longer, since files change."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# For each remembered function, its cache.
_MEMO = ContextVar[dict[Callable[..., Any], Callable[..., Any]] | None]("memo", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Let `@remembered` functions cache their results within this block, starting from an empty cache."""
    token = _MEMO.set({})
    try:
        yield
    finally:
        _MEMO.reset(token)


def remembered(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Cache a function that looks at files, Slurm or the Hub, within `remembering()` and nowhere else."""

    @functools.wraps(function)
    def answer(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if (memo := _MEMO.get()) is None:
            return function(*arguments, **options)
        cached = memo.get(answer) or memo.setdefault(answer, functools.cache(function))
        return cached(*arguments, **options)

    return answer


def forget(function: Callable[..., Any]) -> None:
    """Drop a remembered function's answers, after something that changes them."""
    (_MEMO.get() or {}).pop(function, None)

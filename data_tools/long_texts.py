"""Tokenize a very long text window by window, since a tokenizer takes 200 bytes of memory for each character."""

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

# In characters. A text of up to LONG is tokenized at once.
LONG, _WINDOW, _OVERLAP = 500_000, 100_000, 4_000
# Two windows are joined where this many tokens in a row are equal.
_AGREEING = 8


class _Window(NamedTuple):
    ids: list[int]
    # Where in the whole text each token begins.
    starts: list[int]

    def run(self, index: int) -> tuple[int, ...]:
        return (*self.ids[index : index + _AGREEING], *self.starts[index : index + _AGREEING])


def ids_in_pieces(backend: Any, text: str) -> Iterator[list[int]]:
    """Yield the ids that a `tokenizers.Tokenizer` would make of the whole text, piece by piece.

    A window's first and last tokens may differ from the whole text's, so windows overlap, and join where they agree.
    """

    def window_at(start: int) -> _Window:
        encoding = backend.encode(text[start : start + _WINDOW], add_special_tokens=False)
        return _Window(encoding.ids, [start + begin for begin, _ in encoding.offsets])

    start, given, window = 0, 0, window_at(0)
    while start + _WINDOW < len(text):
        latest = start + _WINDOW - _OVERLAP
        # Begin at a token's start, or the two windows would split a run of one character differently.
        index = bisect.bisect_right(window.starts, latest) - 1
        start = window.starts[index] if index >= 0 and window.starts[index] > latest - _OVERLAP else latest
        following = window_at(start)
        end, begin = _seam(window, following, start + _OVERLAP // 2)
        yield window.ids[given:end]
        window, given = following, begin
    yield window.ids[given:]


def _seam(window: _Window, following: _Window, middle: int) -> tuple[int, int]:
    """Return where to join, as a token index in each window: their first match from `middle` on, or else `middle`."""
    end, begin = (bisect.bisect_left(one.starts, middle) for one in (window, following))
    runs = {window.run(index): index for index in range(end, len(window.ids))}
    later = range(begin, min(begin + _OVERLAP, len(following.ids)))
    return next(((runs[run], index) for index in later if (run := following.run(index)) in runs), (end, begin))


def has_more_tokens(backend: Any, text: str, limit: int) -> bool:
    """Return whether a long text has over `limit` tokens, tokenizing no more than needed. False for a short text."""
    count = 0
    return len(text) > _WINDOW and any((count := count + len(ids)) > limit for ids in ids_in_pieces(backend, text))

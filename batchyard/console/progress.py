"""A progress bar on a terminal, and a line now and then anywhere else."""

import math
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

_LINE_INTERVAL_SECONDS = 10
_FORMAT = "{unit} {n_fmt}/{total_fmt} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"


def is_progress_line(line: str) -> bool:
    return bool(re.match(r"step \d+/\d+ +\d+%\|", line))


class ProgressDisplay:
    def __init__(self, *, live: bool) -> None:
        self._live = live
        self._bar: Any = None
        self._first: tuple[int, float] | None = None
        self._printed = (-1, -math.inf)

    def show(self, progress: Mapping[str, Any], unit: str = "step") -> None:
        if "total" not in progress:
            return
        step, total, now = progress["step"], progress["total"], time.monotonic()
        loss = f"loss {progress['loss']:.4f}" if "loss" in progress else ""
        if self._live:
            # Draw on the real terminal, so that redraws stay out of the rank's log.
            if self._bar is None:
                self._bar = tqdm(
                    total=total, initial=step, file=sys.__stderr__, bar_format=_FORMAT, unit=unit, leave=False
                )
            self._bar.update(step - self._bar.n)
            self._bar.set_postfix_str(", ".join(filter(None, (loss, progress.get("phase")))))
            return
        first_step, began = self._first = self._first or (step, now)
        if step != self._printed[0] and (step == total or now - self._printed[1] >= _LINE_INTERVAL_SECONDS):
            self._printed = (step, now)
            meter = tqdm.format_meter(
                step, total, now - began, ascii=True, bar_format=_FORMAT, unit=unit, postfix=loss, initial=first_step
            )
            print(meter, flush=True)

    def clear(self) -> None:
        """Erase the bar so that a line of text can be printed. The next `show` draws it again."""
        if self._bar is not None:
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

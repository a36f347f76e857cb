"""Distinguish a lasting rise of the loss from noise. This module imports no torch.

Losses are compared with the best level that the run has had, since a running mean would follow a slow rise up.
That level is the highest loss of the best 20 steps in a row, which allows for the noise of small batches and mixtures.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

_WINDOW = 20
# The first steps say little about the noise, so during them the level is at least that of a usual loss.
_OPENING_STEPS, _USUAL_LEVEL = 10, 4.0
_LEAST_LASTING, _MOST_LASTING = 8, 50
_STEPS_OF_AN_EXPLOSION = 3
# Each threshold is a factor and a margin. The margin is for a loss near zero, such as DPO's, which doubles by chance.
_HIGH, _DIVERGED, _EXPLODED = (1.25, 0.5), (1.5, 1.0), (10.0, 20.0)


@dataclass
class Rise:
    """A stretch of steps with a high loss."""

    level: float
    first_step: int
    last_step: int
    # The most recent of its high losses.
    losses: deque[float]
    # The highest that their median has been.
    height: float = -math.inf
    is_lasting: bool = False
    has_diverged: bool = False
    has_ended: bool = False

    def __str__(self) -> str:
        since = f"stayed high until step {self.last_step:,}" if self.has_ended else "has stayed high"
        heights = f"from {_shown(self.level)} or less to about {_shown(self.height)}"
        verb = "diverged" if self.has_diverged else "rose"
        return f"the loss {verb} {heights} at step {self.first_step:,}, and {since}"


class LossCurve:
    """Finds rises in a run's losses, which are added in order.

    `rise` is the one that is going on now, and `reported` is the latest that lasted long enough for a warning.
    """

    def __init__(self, steps: int, last_step: int) -> None:
        """A rise must last for a twentieth of the run's `steps`, within limits, and a divergence twice as long."""
        self._lasting = min(max(steps // 20, _LEAST_LASTING), _MOST_LASTING, max(steps // 3, 2))
        self._last_step = last_step
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._level = _USUAL_LEVEL
        self.rise: Rise | None = None
        self.reported: Rise | None = None

    def add(self, step: int, loss: float) -> None:
        if not self._window:
            self._level = max(self._level, loss)
        if loss > _above(self._level, _HIGH):
            self._add_high(step, loss)
        elif (rise := self.rise) and (not rise.is_lasting or step - rise.last_step >= self._lasting):
            if len(self._window) < _OPENING_STEPS and not rise.is_lasting:
                # The rise was noise, so the first loss was unusually low and made a poor level.
                self._level = statistics.median_low(rise.losses)
            rise.has_ended, rise.has_diverged, self.rise = True, False, None
        self._window.append(loss)
        if len(self._window) >= _OPENING_STEPS:
            self._level = min(self._level, max(self._window))

    def _add_high(self, step: int, loss: float) -> None:
        rise = self.rise = self.rise or Rise(self._level, step, step, deque(maxlen=2 * self._lasting))
        rise.last_step = step
        rise.losses.append(loss)
        median, latest = statistics.median(rise.losses), list(rise.losses)[-_STEPS_OF_AN_EXPLOSION:]
        is_confirmed = len(latest) == _STEPS_OF_AN_EXPLOSION or step == self._last_step
        has_exploded = is_confirmed and min(latest) > _above(rise.level, _EXPLODED)
        is_far_above = len(rise.losses) == rise.losses.maxlen and median > _above(rise.level, _DIVERGED)
        rise.has_diverged |= has_exploded or is_far_above
        if rise.has_diverged or len(rise.losses) >= self._lasting:
            rise.is_lasting, self.reported = True, rise
            rise.height = max(rise.height, statistics.median(latest) if has_exploded else median)


def _above(level: float, bound: tuple[float, float]) -> float:
    factor, margin = bound
    return level + (factor - 1) * abs(level) + margin


def _shown(loss: float) -> str:
    return f"{loss:,.0f}" if 100 <= loss < 1e9 else f"{loss:.3g}"

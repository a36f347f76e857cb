"""What a plot shows, apart from how it is drawn."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#8c510a")
# All bars have one colour, since their names stand beside them, and the other colours each mean one curve.
BAR_COLOUR = "#52606d"
MOST_MARKED = 16
_DASHES = ((), (6, 2), (1, 2), (6, 2, 1, 2))
_MOST_POINTS = 400

Point = tuple[float, float]


class Style(NamedTuple):
    colour: str
    dashes: tuple[int, ...] = ()


IDEAL = Style("#8a94a0", (3, 3))


class Styles(dict[Hashable, Style]):
    """Gives each run or study one style for a whole report."""

    def __missing__(self, subject: Hashable) -> Style:
        turn, place = divmod(len(self), len(COLOURS))
        return self.setdefault(subject, Style(COLOURS[place], _DASHES[turn % len(_DASHES)]))


@dataclass(frozen=True)
class Line:
    label: str
    style: Style
    points: Sequence[Point]


@dataclass(frozen=True)
class Bar:
    label: str
    # None where `text` says why there is no value.
    value: float | None
    text: str
    interval: Point | None = None


@dataclass(frozen=True)
class LinePlot:
    title: str
    x_title: str
    y_title: str
    lines: Sequence[Line]
    from_zero: bool = True
    # The axes that are logarithmic: "x", "xy" or neither.
    log_axes: str = ""


@dataclass(frozen=True)
class BarPlot:
    """A plot of bars from zero. If values have intervals, they are dots on lines, and the axis spans those."""

    title: str
    x_title: str
    bars: Sequence[Bar]

    @property
    def has_intervals(self) -> bool:
        return any(bar.interval for bar in self.bars)


Plot = LinePlot | BarPlot


def thinned(points: Sequence[Point]) -> list[Point]:
    """Average neighbouring points, so that a curve has at most 400."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]

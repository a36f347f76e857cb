"""Tables as LaTeX that needs only booktabs."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from batchyard.console.tables import Column
from batchyard.report.grids import BETTER, WORSE, Grid, grouped, split_mark

# How many characters fit across a page in a small font, and across one of two columns.
_PAGE, _HALF_A_PAGE = 106, 50
_COMMANDS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    # At the start of a row these would be options of the line break before it.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar\allowbreak{}",
    "±": r"$\pm$",
    "↓": r"$\downarrow$",
    "→": r"$\rightarrow$",
    "–": "--",
    BETTER: r"$\dagger$",
    WORSE: r"$\ddagger$",
    # LaTeX's default font encoding lacks these.
    **{sign: rf"{{\fontencoding{{T1}}\selectfont {sign}}}" for sign in '"đĐðÐþÞŋŊąĄęĘįĮųŲǫǪ«»‹›„‚'},
}
_KNOWN_TO_PDFLATEX = re.compile(
    r"[\0-\u0125\u0128-\u0137\u0139-\u013e\u0141-\u0148\u014a-\u0165\u0168-\u017eȘșȚț—‘’“”…€]"
)


def escaped(text: str) -> str:
    text = re.sub(r"\s+", " ", unicodedata.normalize("NFC", text))
    # Two of these in a row would be joined into another sign.
    return "".join(
        _COMMANDS.get(sign, sign) + "{}" * (sign in "-,'" and text[n + 1 : n + 2] == sign)
        for n, sign in enumerate(text)
    )


def needs_other_fonts(latex: str) -> str:
    """Return the characters that pdfLaTeX cannot set without a further package."""
    return "".join(sign for sign in dict.fromkeys(latex) if not (_KNOWN_TO_PDFLATEX.match(sign) or sign in _COMMANDS))


def as_latex(grids: Sequence[Grid]) -> str:
    labels = [re.sub(r"[^a-z0-9]+", "-", grid.title.lower()).strip("-") for grid in grids]
    labels = [f"{label}-{n + 1}" if label in labels[:n] else label for n, label in enumerate(labels)]
    tables = ("\n".join(_table(grid, label)) for grid, label in zip(grids, labels, strict=True))
    return "% Needs \\usepackage{booktabs}.\n" + "\n\n".join(tables) + "\n"


def _width(column: Column) -> int:
    return 2 + max(map(len, [*_heading_lines(column), *column.cells]))


def _heading_lines(column: Column) -> list[str]:
    """Break a heading that is much wider than its figures."""
    words, max_width = column.heading.split(" "), max(10, *map(len, column.cells))
    if len(column.heading) <= max_width or len(words) == 1:
        return [column.heading]
    breaks = ([" ".join(words[:n]), " ".join(words[n:])] for n in range(1, len(words)))
    return min(breaks, key=lambda lines: max(map(len, lines)))


def _table(grid: Grid, label: str) -> Iterator[str]:
    blocks = grid.blocks(_width, _PAGE)
    kind = "table*" if max(sum(map(_width, block)) for block in blocks) > _HALF_A_PAGE else "table"
    yield from (rf"\begin{{{kind}}}[t]", r"\centering\small\setlength{\tabcolsep}{4pt}")
    for number, block in enumerate(blocks):
        yield from [r"\par\medskip"] if number else ()
        yield from _tabular(block)
    bold = ["The best in each column is in bold."] if any(column.best for column in grid.figures) else []
    caption = " ".join([f"{grid.title}.", *bold, *grid.caption])
    yield from (rf"\caption{{{escaped(caption)}}}", rf"\label{{tab:{label}}}", rf"\end{{{kind}}}")


def _tabular(block: Sequence[Column]) -> Iterator[str]:
    yield rf"\begin{{tabular}}{{{''.join('r' if column.is_number else 'l' for column in block)}}}"
    yield r"\toprule"
    if any(column.group for column in block):
        spans, rules, first = [], "", 1
        for group in grouped(block):
            spans.append(rf"\multicolumn{{{len(group)}}}{{c}}{{{escaped(group[0].group)}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + len(group) - 1}}}" if group[0].group else ""
            first += len(group)
        yield from (_row(spans), rules)
    headings = list(map(_heading_lines, block))
    for line in range(-max(map(len, headings)), 0):
        yield _row([escaped(lines[line]) if len(lines) >= -line else "" for lines in headings])
    yield r"\midrule"
    for place in range(len(block[0].cells)):
        yield _row([_cell(column, place) for column in block])
    yield from (r"\bottomrule", r"\end{tabular}")


def _row(cells: Sequence[str]) -> str:
    # A rule before the row would take a parenthesis for its option.
    return re.sub(r"^\(", "{(}", " & ".join(cells)) + r" \\"


def _cell(column: Column, place: int) -> str:
    if not column.is_number:
        return escaped(column.cells[place])
    text, mark = split_mark(column.cells[place])
    value, _, spread = text.partition(" ± ")
    value = re.sub(r"^-(?=\d)", "$-$", escaped(value))
    value = rf"\textbf{{{value}}}" if place in column.best else value
    # To keep the figures aligned, a mark takes no width, and a figure without a deviation is padded for one.
    value += _deviation(spread) if spread else ""
    value += rf"\rlap{{\textsuperscript{{{escaped(mark)}}}}}" if mark else ""
    widest = max((split_mark(cell)[0].partition(" ± ")[2] for cell in column.cells), key=len)
    return value + (rf"\hphantom{_deviation(widest)}" if widest and not spread else "")


def _deviation(text: str) -> str:
    return rf"{{\scriptsize\,$\pm$\,{escaped(text)}}}"

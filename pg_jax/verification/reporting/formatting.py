"""Tables and numbers for terminals and notebooks."""

import html
import math
import textwrap

Cells = list[list[str]]


def percent(share: float) -> str:
    """A relative size: as a percentage, or if it is mere rounding, in powers of ten."""
    if not math.isfinite(share):
        return "any size"
    if share < 1e-6:
        return f"{share:.1e}" if share else "0"
    return f"{100 * share:.3g}%" if share < 9.99 else f"{100 * share:,.0f}%"


def with_margin(share: float, margin: float) -> str:
    """A relative size, and its margin if it has one."""
    return percent(share) + (f" ± {percent(margin)}" if margin else "")


def listed(words: list[str]) -> str:
    """Such as "1, 2 and 3"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def as_text(heading: str, table: Cells, paragraphs: list[str]) -> str:
    """A heading, a table whose first row names its columns, and paragraphs."""
    widths = [max(map(len, column)) for column in zip(*table)]
    rows = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    wrapped = [
        textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False) for text in paragraphs
    ]
    return "\n".join([heading, "", *rows, "", *wrapped]).rstrip()


def as_html(heading: str, table: Cells, paragraphs: list[str]) -> str:
    """The same as `as_text`, with every string escaped."""

    def row(cells: list[str], tag: str) -> str:
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            + "</tr>"
        )

    rows = row(table[0], "th") + "".join(row(cells, "td") for cells in table[1:])
    text = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs)
    return f"<div><p><strong>{html.escape(heading)}</strong></p><table>{rows}</table>{text}</div>"

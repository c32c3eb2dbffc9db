"""One description of a result, shown as text in a terminal and as HTML in a notebook or a page."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import pandas as pd

_WIDTH = 100


def number(value: float) -> str:
    """Three decimals, or three significant digits where those would show nothing."""
    return f"{value:,.3f}" if value == 0 or not 0 < abs(value) < 0.01 else f"{value:.3g}"


def probability(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


@dataclass(frozen=True)
class Summary:
    title: str
    parts: Sequence[str | pd.DataFrame | Summary]  # paragraphs, tables and sections

    def text(self) -> str:
        def show(part: str | pd.DataFrame | Summary) -> str:
            if isinstance(part, pd.DataFrame):
                return _formatted(part).to_string()
            return (
                part.text()
                if isinstance(part, Summary)
                else textwrap.fill(part, _WIDTH, break_on_hyphens=False)
            )

        return "\n\n".join([f"{self.title}\n{'-' * min(len(self.title), _WIDTH)}", *map(show, self.parts)])

    def html(self, level: int = 3) -> str:
        def show(part: str | pd.DataFrame | Summary) -> str:
            if isinstance(part, pd.DataFrame):
                return f'<div class="table">{_formatted(part).to_html(border=0)}</div>'
            return part.html(level + 1) if isinstance(part, Summary) else f"<p>{escape(part)}</p>"

        body = "".join([f"<h{level}>{escape(self.title)}</h{level}>", *map(show, self.parts)])
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # dollar signs are not formulas


def _formatted(table: pd.DataFrame) -> pd.DataFrame:
    def cells(values: pd.Series) -> pd.Series:
        if values.dtype.kind != "f":
            return values.map(lambda value: f"{value:,}" if type(value) is int else str(value))
        if str(values.name).startswith(("smd", "ks", "outside", "correlation", "variance_ratio")):
            return values.map(lambda value: f"{value:z.3f}").where(values.notna(), "")
        return values.map(probability if values.name == "p_value" else number).where(values.notna(), "NaN")

    return table.apply(cells).rename_axis(index=[None] * table.index.nlevels) if len(table) else table


class Printable:
    """A result that describes itself."""

    def _describe(self) -> Summary:
        raise NotImplementedError

    def summary(self) -> str:
        return self._describe().text()

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self._describe().html()

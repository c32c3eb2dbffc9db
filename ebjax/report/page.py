"""One self-contained HTML page: no scripts, and nothing fetched."""

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, NamedTuple

lazy from matplotlib.figure import Figure

from ebjax.report.summary import Summary

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5d9e0 }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; margin: .75rem 0 }
th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap }
tbody th { text-align: left; font-weight: 500 }
thead th { white-space: normal; vertical-align: bottom; border-bottom: 1px solid #1c2330 }
tbody tr:nth-child(even) { background: #f3f5f8 }
img { width: 30rem; max-width: 100%; vertical-align: top }
"""


class Picture(NamedTuple):
    description: str
    draw: Callable[[Any], Any]  # onto the axes given
    height: float = 4.2


def page(title: str, contents: Sequence[Summary | Picture]) -> str:
    body = "\n".join(part.html(2) if isinstance(part, Summary) else _image(part) for part in contents)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body}\n</body></html>\n"
    )


def _image(picture: Picture) -> str:
    figure, png = Figure(figsize=(6, picture.height), layout="constrained"), io.BytesIO()
    picture.draw(figure.subplots())
    figure.savefig(png, format="png", dpi=140)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{escape(picture.description)}" src="data:image/png;base64,{encoded}">'

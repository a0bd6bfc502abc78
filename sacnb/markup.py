"""Pieces of HTML. All text is escaped here, and colours follow JupyterLab's theme."""

import base64
import mimetypes
from collections.abc import Iterable, Mapping, Sequence
from html import escape

STYLE = """<style>
.sacnb { line-height: 1.45; color: var(--jp-ui-font-color1, #222); overflow-wrap: anywhere; }
.sacnb p, .sacnb ul { margin: 6px 0; }
.sacnb table { border-collapse: collapse; margin: 6px 0; font-variant-numeric: tabular-nums; table-layout: auto; }
.sacnb th, .sacnb td { padding: 2px 5px; text-align: right; border-bottom: 1px solid var(--jp-border-color2, #ddd); }
.sacnb td + td { white-space: nowrap; }
.sacnb th { overflow-wrap: normal; vertical-align: bottom; }
.sacnb td:first-child { min-width: 6em; overflow-wrap: break-word; }
.sacnb .words th, .sacnb .words td { text-align: left; white-space: normal; }
.sacnb th:first-child, .sacnb td:first-child { text-align: left; }
.sacnb .bars td:last-child { width: 260px; }
.sacnb .bar { height: 11px; min-width: 1px; background: #0072B2; }
.sacnb .quiet { color: var(--jp-ui-font-color2, #666); }
.sacnb .problem { border-left: 4px solid #D55E00; padding: 4px 10px; background: #D55E0020; white-space: pre-wrap; }
.sacnb .notice { border-left: 4px solid #E69F00; padding: 4px 10px; background: #E69F0028; font-weight: 600; }
.sacnb .answer { border-left: 4px solid #0072B2; padding: 2px 12px; background: #0072B218; font-size: 1.1em; }
.sacnb .advises p:last-child { font-weight: 600; }
.sacnb pre { padding: 8px; margin: 6px 0; background: #8882; white-space: pre-wrap; line-height: 1.35; }
.sacnb a { color: var(--jp-content-link-color, #0072B2); text-decoration: underline; margin-right: 14px; }
.sacnb img { max-width: 100%; }
body[data-jp-theme-light="false"] .sacnb img { filter: invert(0.93) hue-rotate(180deg); }
</style>"""


def styled(*parts: str) -> str:
    """Joins pieces that are HTML already."""
    return f'{STYLE}<div class="sacnb">{"".join(parts)}</div>'


def paragraph(text: object, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(str(text))}</p>'


def headline(text: object) -> str:
    return f"<p><b>{escape(str(text))}</b></p>"


def answer(lines: Iterable[str], ends_with_advice: bool = True) -> str:
    """What a reader should see first."""
    return f'<div class="answer{" advises" * ends_with_advice}">{"".join(map(paragraph, lines))}</div>'


def bullets(lines: Iterable[str], kind: str = "quiet") -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return items and f'<ul class="{kind}">{items}</ul>'


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def folded(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{code(text)}</details>"


def _breakable(cell: object) -> str:
    """A variant's name may wrap after a plus, and a long part of it after an underscore."""
    text = escape(str(cell))
    return (text.replace("_", "_<wbr>") if len(text) > 16 else text).replace("+", "+<wbr>")


def table(rows: Sequence[Sequence[object]], kind: str = "") -> str:
    """The first row holds the headings. The kind "words" is for text, and the default for figures."""

    def line(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_breakable(cell)}</{tag}>' for cell in cells)}</tr>"

    lines = line(rows[0], "th") + "".join(line(row, "td") for row in rows[1:])
    return f'<div style="overflow-x: auto"><table class="{kind}">{lines}</table></div>'


def bars(rows: Iterable[tuple[str, float, str]]) -> str:
    """Each row is a name, its share of the whole, and a figure."""

    def line(name: str, share: float, figure: str) -> str:
        bar = f'<div class="bar" style="width: {100 * min(share, 1):.1f}%"></div>'
        return f"<tr><td>{escape(name)}</td><td>{escape(figure)}</td><td>{share:.0%}</td><td>{bar}</td></tr>"

    return f'<table class="bars">{"".join(line(*row) for row in rows)}</table>'


def data_uri(name: str, content: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture(name: str, png: bytes) -> str:
    return f'<p><img alt="{escape(name)}" src="{data_uri("plot.png", png)}"></p>'


def download_links(files: Mapping[str, bytes]) -> str:
    links = (
        f'<a download="{escape(name)}" href="{data_uri(name, data)}">{escape(name)}</a> '
        for name, data in files.items()
    )
    return f"<p>{''.join(links)}</p>"

"""One model of a report, with a text renderer and an HTML renderer.

A report is a sequence of blocks. The HTML renderer escapes all text, and its colours follow JupyterLab's theme.
"""

import base64
import mimetypes
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from sacnb.core.aliases import NamedTexts
from sacnb.core.text import plain_table

Files = dict[str, str | bytes]  # by file name
ADVICE = "advice"  # the style of blocks that say what to do; an exported page has them before its figures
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
.sacnb .headline { font-weight: bold; }
.sacnb .quiet { color: var(--jp-ui-font-color2, #666); }
.sacnb .problem { border-left: 4px solid #D55E00; padding: 4px 10px; background: #D55E0020; white-space: pre-wrap; }
.sacnb .notice { border-left: 4px solid #E69F00; padding: 4px 10px; background: #E69F0028; font-weight: 600; }
.sacnb .prompt { padding: 14px 16px; background: #0072B2; color: white; font-size: 1.6em; font-weight: bold; }
.sacnb .answer { border-left: 4px solid #0072B2; padding: 2px 12px; background: #0072B218; font-size: 1.1em; }
.sacnb .advises p:last-child { font-weight: 600; }
.sacnb pre { padding: 8px; margin: 6px 0; background: #8882; white-space: pre-wrap; line-height: 1.35; }
.sacnb a { color: var(--jp-content-link-color, #0072B2); text-decoration: underline; margin-right: 14px; }
.sacnb img { max-width: 100%; }
body[data-jp-theme-light="false"] .sacnb img { filter: invert(0.93) hue-rotate(180deg); }
</style>"""


class Block(NamedTuple):
    """One piece of a report. A block without content is not shown."""

    kind: str
    content: Any
    style: str = ""  # a class in STYLE


class Report(NamedTuple):
    """A result's blocks, grouped by their place in a panel or page."""

    answer: Sequence[Block] = ()  # what a reader must see first
    findings: Sequence[Block] = ()  # the main figures
    details: Sequence[Block] = ()  # these go under the plots
    appendix: Sequence[Block] = ()  # only on an exported page

    @property
    def blocks(self) -> list[Block]:
        return [*self.answer, *self.findings, *self.details]


class Reported:
    """Base class of results, which print as text and show as HTML in a notebook."""

    def report(self) -> Report:
        raise NotImplementedError

    @property
    def title(self) -> str:
        """A few words that name the exported page and folder."""
        return type(self).__name__.lower()

    @property
    def is_empty(self) -> bool:
        """Whether a partial result has too little to replace an earlier one, on screen or in a file."""
        return False

    def files(self) -> Files:
        """Return the data files to export, by name."""
        return {}

    def __str__(self) -> str:
        return as_text(self.report().blocks)

    def _repr_html_(self) -> str:
        return as_html(self.report().blocks)

    def _repr_mimebundle_(self, **options: object) -> NamedTexts:
        """Give a saved notebook the report as its plain text, in place of the dataclass's long `repr`."""
        return {"text/plain": str(self)}


def paragraph(text: object, style: str = "") -> Block:
    """Return a paragraph. The styles are "headline", "quiet", "notice", "problem" and "prompt"."""
    return Block("p", str(text or ""), style)


def code(text: str, style: str = "") -> Block:
    return Block("pre", text, style)


def summary(lines: Iterable[str], ends_with_advice: bool = False) -> Block:
    """Return a highlighted summary. `ends_with_advice` makes the last line bold."""
    return Block("answer", list(lines), "answer advises" if ends_with_advice else "answer")


def bullets(lines: Iterable[str], style: str = "") -> Block:
    return Block("bullets", list(lines), style)


def table(rows: Sequence[Sequence[object]], style: str = "") -> Block:
    """Return a table whose first row is the header. The default style suits numbers, and "words" suits text."""
    return Block("table", [list(map(str, row)) for row in rows], style)


def facts(title: str, values: Mapping[str, object]) -> list[Block]:
    """Return a heading and a table of names and values."""
    return [Block("h2", title), table([("", "value"), *values.items()])]


def bars(rows: Iterable[tuple[str, float, str]]) -> Block:
    """Return a bar chart. Each row is (name, share of the total, formatted value)."""
    return Block("bars", list(rows))


def folded(title: str, text: str) -> Block:
    """Return preformatted text that is collapsed under a title. HTML only."""
    return Block("folded", (title, text))


def picture(name: str, png: bytes) -> Block:
    """Return an embedded PNG with `name` as its alt text. HTML only."""
    return Block("picture", (name, png))


def download_links(files: Mapping[str, bytes]) -> Block:
    """Return links that embed the files' contents. HTML only."""
    return Block("downloads", files)


def _text_of(block: Block) -> str:
    match block.kind:
        case "answer":
            return "\n".join(block.content)
        case "bullets":  # a flag such as --num-envs stays in one piece
            lines = (f"- {line}" for line in block.content)
            return "\n".join(textwrap.fill(line, 110, subsequent_indent="  ", break_on_hyphens=False) for line in lines)
        case "table":
            return plain_table(block.content)
        case "bars":
            rows = [(name, f"{share:4.0%}", figure, "#" * round(40 * share)) for name, share, figure in block.content]
            return plain_table(rows)
    return block.content


def as_text(blocks: Iterable[Block]) -> str:
    """Render blocks for a terminal. A blank line precedes each later block, except a notice."""
    parts = (("\n" if block.style == "notice" else "\n\n") + _text_of(block) for block in blocks if block.content)
    return "".join(parts).lstrip("\n")


def _tags(tag: str, texts: Iterable[str]) -> str:
    """Escape each text and wrap it in the tag."""
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _cells(tag: str, cells: Iterable[str]) -> str:
    """Return a table row. A variant's name may wrap after a plus, and a long one after an underscore."""
    texts = (text.replace("_", "_<wbr>") if len(text) > 16 else text for text in map(escape, cells))
    return "<tr>" + "".join(f"<{tag}>{text.replace('+', '+<wbr>')}</{tag}>" for text in texts) + "</tr>"


def _bar(name: str, share: float, figure: str) -> str:
    bar = f'<div class="bar" style="width: {100 * min(share, 1):.1f}%"></div>'
    return f"<tr>{_tags('td', [name, figure])}<td>{share:.0%}</td><td>{bar}</td></tr>"


def _data_uri(name: str, content: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _html_of(block: Block) -> str:
    kind, content, style = block
    match kind:
        case "answer":
            return f'<div class="{style}">{_tags("p", content)}</div>'
        case "bullets":
            return f'<ul class="{style}">{_tags("li", content)}</ul>'
        case "table":
            rows = _cells("th", content[0]) + "".join(_cells("td", row) for row in content[1:])
            return f'<div style="overflow-x: auto"><table class="{style}">{rows}</table></div>'
        case "bars":
            return f'<table class="bars">{"".join(_bar(*row) for row in content)}</table>'
        case "folded":
            return f"<details><summary>{escape(content[0])}</summary><pre>{escape(content[1])}</pre></details>"
        case "picture":
            return f'<p><img alt="{escape(content[0])}" src="{_data_uri("plot.png", content[1])}"></p>'
        case "downloads":
            links = (
                f'<a download="{escape(name)}" href="{_data_uri(name, data)}">{escape(name)}</a> '
                for name, data in content.items()
            )
            return f"<p>{''.join(links)}</p>"
    return f'<{kind} class="{style}">{escape(content)}</{kind}>'


def as_html(blocks: Iterable[Block]) -> str:
    """Render blocks with their style sheet, or return "" if none has content."""
    body = "".join(_html_of(block) for block in blocks if block.content)
    return body and f'{STYLE}<div class="sacnb">{body}</div>'

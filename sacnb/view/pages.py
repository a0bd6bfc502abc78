"""HTML for notebooks and for the report. All text is escaped here, and colours follow JupyterLab's theme."""

import base64
import mimetypes
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from sacnb.files import PathLike, write_atomically
from sacnb.measure import summary
from sacnb.measure.results import Result
from sacnb.view import plots

STYLE = """<style>
.sacnb { line-height: 1.45; color: var(--jp-ui-font-color1, #222); overflow-wrap: anywhere; }
.sacnb p, .sacnb ul { margin: 6px 0; }
.sacnb table { border-collapse: collapse; margin: 6px 0; font-variant-numeric: tabular-nums; table-layout: auto; }
.sacnb th, .sacnb td { padding: 2px 10px; text-align: right; border-bottom: 1px solid var(--jp-border-color2, #ddd); }
.sacnb td + td, .sacnb th { white-space: nowrap; }
.sacnb th:first-child, .sacnb td:first-child { text-align: left; }
.sacnb .quiet { color: var(--jp-ui-font-color2, #666); }
.sacnb .problem { border-left: 4px solid #D55E00; padding: 4px 10px; background: #D55E0020; white-space: pre-wrap; }
.sacnb pre { padding: 8px; margin: 6px 0; background: #8882; white-space: pre-wrap; line-height: 1.35; }
.sacnb a { color: var(--jp-content-link-color, #0072B2); text-decoration: underline; margin-right: 14px; }
.sacnb img { max-width: 100%; }
</style>"""


def styled(*parts: str) -> str:
    """Joins pieces that are HTML already."""
    return f'{STYLE}<div class="sacnb">{"".join(parts)}</div>'


def paragraph(text: object, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(str(text))}</p>'


def headline(text: object) -> str:
    return f"<p><b>{escape(str(text))}</b></p>"


def bullets(lines: Iterable[str], kind: str = "quiet") -> str:
    return f'<ul class="{kind}">{"".join(f"<li>{escape(line)}</li>" for line in lines)}</ul>'


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def folded(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{code(text)}</details>"


def table(rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"


def data_uri(name: str, content: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def download_links(files: Mapping[str, bytes]) -> str:
    links = (
        f'<a download="{escape(name)}" href="{data_uri(name, data)}">{escape(name)}</a> '
        for name, data in files.items()
    )
    return f"<p>{''.join(links)}</p>"


def findings(result: Result) -> str:
    return headline(summary.conclusion(result)) + table(summary.table(result)) + bullets(summary.problems(result), "")


def result_html(result: Result) -> str:
    return styled(
        paragraph(f"{result.description}. Time per {result.method.unit}.", "quiet"),
        findings(result),
        bullets(summary.remarks(result)),
    )


def report_page(result: Result) -> str:
    figures = {
        "Speed-ups, samples and phases": plots.plot_overview,
        "Warm-up": plots.plot_warmup,
        "Threads": plots.plot_timeline,
    }
    facts = {"Workload": result.workload, "Method": vars(result.method), "Machine": result.machine | result.versions}
    body = styled(
        f"<h1>SAC timings: {escape(str(result.workload.get('name')))}</h1>",
        paragraph(f"{result.description}. Time per {result.method.unit}, measured {result.created}.", "quiet"),
        findings(result),
        bullets(summary.remarks(result)),
        *(
            f'<p><img alt="{name}" src="{data_uri("x.png", draw(result).encoded())}"></p>'
            for name, draw in figures.items()
        ),
        *(f"<h2>{name}</h2>{table([('', 'value'), *values.items()])}" for name, values in facts.items()),
        f"<h2>Repeat this run</h2>{code(summary.repeat_code(result))}",
    )
    page_style = (
        "font: 15px system-ui, sans-serif; max-width: 1050px; margin: 2em auto; padding: 0 1em; background: white"
    )
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>sacnb report</title>'
    return f'{head}<body style="{page_style}">{body}</body></html>'


def report(result: Result, path: PathLike = "report.html") -> Path:
    """One self-contained page with the plots, the table, the workload and the machine."""
    return write_atomically(path, report_page(result))

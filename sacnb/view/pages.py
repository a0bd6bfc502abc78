"""A result as HTML, for notebooks and as a report."""

from dataclasses import replace
from html import escape
from pathlib import Path

from sacnb.files import PathLike, write_atomically
from sacnb.markup import bullets, code, paragraph, picture, styled, table
from sacnb.measure import summary
from sacnb.measure.results import Result
from sacnb.view import plots, run_plots


def _of_the_run(result: Result) -> list[str]:
    if not result.diagnosis:
        return []
    parts = ["<h2>Where the time went</h2>", result.diagnosis.html()]
    if result.projection:
        drawn = picture("The run, and its projection", run_plots.plot_run(result).encoded())
        parts += ["<h2>What sacnb would save</h2>", result.projection.html(), drawn]
        if lines := summary.plugin_lines(result):
            parts += [paragraph(summary.CONFIG_ADVICE), code(lines)]
    return [*parts, "<h2>The timings behind it</h2>"]


def report_page(result: Result) -> str:
    figures = {
        "Speed-ups, samples and phases": lambda result: plots.plot_overview(
            replace(result, diagnosis=None, projection=None)
        ),
        "Warm-up": plots.plot_warmup,
        "Threads": plots.plot_timeline,
    }
    facts = {"Workload": result.workload, "Method": vars(result.method), "Machine": result.machine | result.versions}
    body = styled(
        f"<h1>Timings: {escape(str(result.workload.get('name')))}</h1>",
        paragraph(f"Measured {result.created}.", "quiet"),
        *_of_the_run(result),
        summary.findings(result),
        bullets(summary.remarks(result)),
        *(picture(name, draw(result).encoded()) for name, draw in figures.items()),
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

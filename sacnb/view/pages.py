"""A result as HTML, for notebooks and as a report."""

from dataclasses import replace
from html import escape
from pathlib import Path

from sacnb.files import PathLike, write_atomically
from sacnb.markup import bullets, code, paragraph, picture, styled, table
from sacnb.measure import summary
from sacnb.measure.results import Result
from sacnb.runs.comparison import RunComparison
from sacnb.trials.outcome import Trial
from sacnb.view import plots, run_plots
from sacnb.view.comparison_plots import plot_comparison
from sacnb.view.trial_plots import plot_lanes, plot_trial, timelines_of

PAGE_STYLE = "font: 15px system-ui, sans-serif; max-width: 1050px; margin: 2em auto; padding: 0 1em; background: white"


def _page(title: str, *parts: str) -> str:
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
    return f'{head}<body style="{PAGE_STYLE}">{styled(f"<h1>{escape(title)}</h1>", *parts)}</body></html>'


def _of_the_run(result: Result) -> list[str]:
    if not result.diagnosis:
        return []
    parts = [summary.answer(result)]
    if lines := summary.plugin_lines(result):
        parts += [paragraph(summary.CONFIG_ADVICE), code(lines)]
    parts += ["<h2>Where the time went</h2>", result.diagnosis.details_html()]
    if result.projection:
        drawn = picture("The run, and its projection", run_plots.plot_run(result).encoded())
        parts += ["<h2>What sacnb would save</h2>", result.projection.html(), drawn]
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
    title = f"The run {result.diagnosis.run}" if result.diagnosis else f"Timings: {result.workload.get('name')}"
    return _page(
        title,
        *_of_the_run(result),
        paragraph(f"Measured {result.created}.", "quiet"),
        summary.findings(result),
        bullets(summary.remarks(result)),
        *(picture(name, draw(result).encoded()) for name, draw in figures.items()),
        *(f"<h2>{name}</h2>{table([('', 'value'), *values.items()])}" for name, values in facts.items()),
        f"<h2>Repeat this run</h2>{code(summary.repeat_code(result))}",
    )


def comparison_page(comparison: RunComparison) -> str:
    drawn = picture("Both runs, by step and by time", plot_comparison(comparison).encoded())
    return _page(" and ".join(comparison.names), comparison.answer_html(), drawn, comparison.details_html())


def trial_page(trial: Trial) -> str:
    pictures = [picture("Steps a second", plot_trial(trial).encoded())]
    if timelines_of(trial):
        pictures.append(picture("Who waits for whom", plot_lanes(trial).encoded()))
    machine = table([("", "value"), *(trial.machine | trial.versions).items()])
    parts = trial.answer_html(), *pictures, trial.table_html(), trial.details_html()
    return _page("A trial", *parts, "<h2>Machine</h2>", machine)


def report(result: Result | RunComparison | Trial, path: PathLike = "report.html") -> Path:
    """One self-contained page: of a result, of two runs' comparison, or of a trial."""
    if isinstance(result, Trial):
        return write_atomically(path, trial_page(result))
    return write_atomically(path, comparison_page(result) if isinstance(result, RunComparison) else report_page(result))

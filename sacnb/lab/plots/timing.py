"""Plots of benchmark results: speed-ups, samples, phases, timelines and warm-up."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle, groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import sacnb
from sacnb.core.aliases import NamedTexts
from sacnb.core.description import DESCRIPTIONS
from sacnb.core.text import significant

from ..timing.result import Result, reference_name, standing, times
from ..timing.side_by_side import SideBySide
from ..timing.timings import CHANGES_MATHS, Measurement
from . import BLUE, COMPACT_WIDTH, GREY, VERMILION, WIDTH, Chart, Plot, Plots, Styles, plot_spans, series_style
from .runs import draw_run

# Paul Tol's colour-blind-safe colours: blues for forward passes, reds for backward passes.
FORWARD_COLOURS = ("#88CCEE", "#332288", "#4477AA", "#44AA99")
BACKWARD_COLOURS = ("#CC6677", "#882255", "#AA4499", "#EE8866")
VERDICT_STYLES = {"faster": (BLUE, ">"), "slower": (VERMILION, "<"), "unclear": (GREY, "o")}
POINTS_PER_BLOCK = 30
WITHHELD = "withheld: the machine was busy"
Results = Result | Sequence[Result] | Mapping[str, Result]


def phase_colours() -> NamedTexts:
    """Return each phase's colour, in the order in which an update runs the phases."""
    forward: NamedTexts = {}
    backward: NamedTexts = {}
    for algorithm in DESCRIPTIONS.values():
        forward |= zip(algorithm.forward_phases, cycle(FORWARD_COLOURS))
        backward |= zip(algorithm.backward_phases, cycle(BACKWARD_COLOURS))
    return {
        "sampling": "#DDCC77",
        "conversion": "#999933",
        **forward,
        "losses": "#117733",
        **backward,
        "statistics": "#555555",
        "fused passes": "#BBCCEE",
        "fused steps": "#FFCCCC",
        "fused update": "#BBCCEE",
        "other": "#DDDDDD",
    }


def _phase_styles(phases: set[str]) -> Styles:
    """Return the styles of these phases, in update order, with unknown phases last."""
    colours = phase_colours()
    return {
        phase: {
            "label": phase,
            "facecolor": colours.get(phase, "#BBBBBB"),
            "hatch": "///" if phase.startswith("fused") else None,
            "edgecolor": "#555555",
            "linewidth": 0,
        }
        for phase in [*colours, *sorted(phases)]
        if phase in phases
    }


def _say_if_withheld(chart: Chart, result: Result) -> None:
    """Explain a chart that a busy machine has left empty."""
    if result.variants and not result.quotable:
        chart.axes.set(xticks=[], yticks=[])
        chart.axes.minorticks_off()
        chart.axes.text(0.5, 0.5, WITHHELD, ha="center", va="center", color=GREY, transform=chart.axes.transAxes)


def _draw_series(axes: Axes, variant: Measurement, rounds_per_heat: int, style: dict) -> None:
    """Draw a variant's calls and round medians. The line breaks between heats and after the block timed alone."""
    blocks = {key: block for key, block in ({-1: variant.preview} | variant.rounds).items() if block}
    thinned = {key: block[:: len(block) // POINTS_PER_BLOCK + 1] for key, block in blocks.items()}
    places = np.concatenate([key + 1 + np.linspace(-0.3, 0.3, len(block)) for key, block in thinned.items()])
    axes.plot(places, 1e3 * np.concatenate(list(thinned.values())), ".", color=style["color"], alpha=0.25, ms=3)
    for _, heat in groupby(sorted(blocks), lambda key: key // rounds_per_heat):
        keys = list(heat)
        medians = [1e3 * np.median(blocks[key]) for key in keys]
        axes.plot(np.add(keys, 1), medians, ms=4, linestyle=":" if variant.failed else "-", **style)


def _draw_samples(chart: Chart, result: Result) -> None:
    axes = chart.axes
    handles = {}
    rounds = result.method.rounds
    for index, variant in enumerate(result.variants):
        if variant in result.quotable and (variant.preview or variant.rounds):
            _draw_series(axes, variant, rounds, series_style(index))
            handles[variant.marked_label] = axes.lines[-1]
    heats = max(1, math.ceil(result.rounds_made / rounds))
    for heat in range(1, heats):
        axes.axvline(heat * rounds + 0.5, color=GREY, linewidth=0.8, linestyle="--")
    hint = "0: timed alone" + ("; dashes: heats" if heats > 1 else "")
    height = 0.7 if chart.plot.get_figwidth() == COMPACT_WIDTH else 1.4  # the playground must fit a laptop's screen
    chart.dress("Every call, and each round's median", f"round ({hint})", f"ms per {result.method.unit}", height)
    axes.set_xlim(-0.6, heats * rounds + 0.6)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    chart.log_scale("y")
    chart.legend(handles)
    _say_if_withheld(chart, result)


def _speedup_text(result: Result, variant: Measurement) -> str:
    """Return the text beside a variant's row: its speed-up and verdict, or why it has none."""
    speedup = result.speedup(variant)
    ratio = result.ratio_so_far(variant)
    if variant.failed:
        return "failed" + (f"; ran at {ratio:.2f}x, not ranked" if ratio else ", not ranked")
    if not ratio:
        waiting = "withheld" if result.verdict(variant) == "withheld" else "not compared yet"
        return f"{'verified' if variant.exact else CHANGES_MATHS}; {waiting}"
    figure = times(speedup) if speedup else f"{significant(ratio)}x"
    return f"{figure}, {standing(result, variant)}"


def _by_label(results: Results) -> Mapping[str, Result]:
    """Return the results by the label that precedes their variants' names."""
    if isinstance(results, Result):
        return {"": results}
    if isinstance(results, Mapping):
        return results
    return {
        f"{number}. {result.workload.get('name')}, {result.machine.get('processor')}": result
        for number, result in enumerate(results, 1)
    }


def _draw_speedups(chart: Chart, results: Results) -> None:
    """Draw a row for each result's variants. The rows of one variant stand together."""
    results = _by_label(results)
    labels = dict.fromkeys(variant.label for result in results.values() for variant in result.compared)
    rows = {
        f"{prefix}: {label}" if prefix else label: (result, variant)
        for label in labels
        for prefix, result in results.items()
        for variant in result.compared
        if variant.label == label
    }
    axes = chart.axes
    edges = [0.8, 1.25]
    for row, (result, variant) in enumerate(rows.values()):
        if not variant.failed and (ratio := result.ratio_so_far(variant)):
            _, low, high = result.speedup(variant) or (ratio, ratio, ratio)
            colour, marker = VERDICT_STYLES[result.verdict(variant)]
            axes.plot([low, high], [row, row], color=colour, linewidth=2.5, solid_capstyle="butt")
            axes.plot(ratio, row, marker, color=colour, ms=7, fillstyle="full" if variant.exact else "none")
            edges += [low / 1.15, high * 1.15]
    axes.axvline(1, color="black", linewidth=0.8)
    chart.log_scale("x", "x")
    axes.set_xlim(min(edges), max(edges))
    chart.label_rows(rows, [_speedup_text(*row) for row in rows.values()])
    references = {reference_name(result) for result in results.values()}
    reference = references.pop() if len(references) == 1 else "its own reference"
    is_busy = any(result.disturbed for result in results.values())
    chart.dress(
        "Speed-up, on a busy machine" if is_busy else "Speed-up, with its 95% interval",
        f"times as fast as {reference}",
    )


def _draw_phases(chart: Chart, result: Result) -> None:
    rows = {}
    for variant in result.quotable:
        if total := sum(variant.phases.values()):
            # Timing the phases slows a call, so their shares are scaled to the median of uninstrumented calls.
            call = result.seconds(variant) or np.median(variant.preview or [total])
            rows[variant.marked_label] = {phase: 1e3 * call * time / total for phase, time in variant.phases.items()}
    chart.stacks(rows, _phase_styles(set().union(*rows.values())))
    chart.dress("Where the time goes", f"ms per {result.method.unit}")
    _say_if_withheld(chart, result)


def _stacked(results: Results, width: float, *drawings: Callable[[Chart, Any], None]) -> Plot:
    """Return a figure with one chart below the other."""
    captions = dict.fromkeys(result.caption for result in _by_label(results).values())
    plot = Plot(width, " ".join(captions), [1] * len(drawings))
    for draw, chart in zip(drawings, plot.charts, strict=True):
        draw(chart, results)
    return plot.fitted()


def plot_samples(result: Result, width: float = WIDTH) -> Plot:
    """Plot each variant's call times and round medians. Long blocks are thinned to at most 30 points.

    Args:
        result: A `Result`, such as from `bench`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_samples(sacnb.bench(sacnb.load_workload("3DBall"), ["fast"]))
    """
    return _stacked(result, width, _draw_samples)


def plot_speedups(results: Results, width: float = WIDTH) -> Plot:
    """Plot each variant's speed-up, with its 95% interval and verdict.

    Args:
        results: A `Result`, or several in a list or by label, such as from different machines. Speed-ups stay
            relative to the reference of the result that they come from.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_speedups({"laptop": sacnb.load_result("laptop.json"), "server": sacnb.load_result("server.json")})
    """
    return _stacked(results, width, _draw_speedups)


def plot_side_by_side(comparison: SideBySide, width: float = WIDTH) -> Plot:
    """Plot the speed-ups of saved results, variant by variant."""
    plot = Plot(width, comparison.caption)
    _draw_speedups(plot.charts[0], comparison.labelled_results)
    return plot.fitted()


def plot_phases(result: Result, width: float = WIDTH) -> Plot:
    """Plot each variant's time per call as a bar, split by phase.

    Args:
        result: A `Result`, such as from `bench`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_phases(sacnb.bench(sacnb.load_workload("3DBall"), ["fast"]))
    """
    return _stacked(result, width, _draw_phases)


def plot_live(result: Result) -> Plot:
    """Plot the speed-ups and samples, small enough for a laptop's screen."""
    return _stacked(result, COMPACT_WIDTH, _draw_speedups, _draw_samples)


def plot_overview(result: Result, width: float = WIDTH) -> Plot:
    """Plot the speed-ups, samples and phases in one figure, with the run's time breakdown if the result has one.

    Args:
        result: A `Result`, such as from `bench` or `project`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_overview(sacnb.bench(sacnb.load_workload("3DBall"), ["fast"]))
    """
    run = [draw_run] if result.diagnosis or result.projection else []
    return _stacked(result, width, _draw_speedups, _draw_samples, _draw_phases, *run)


def plot_timeline(result: Result, width: float = WIDTH) -> Plot:
    """Plot one call of each variant, with a row per thread. Aligned bars ran, or waited, at the same time.

    Args:
        result: A `Result`, such as from `bench`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_timeline(sacnb.bench(sacnb.load_workload("3DBall"), ["forward_threads"]))
    """
    timelines = []
    for variant in result.quotable:
        threads = list(dict.fromkeys(["MainThread", *sorted(span[1] for span in variant.timeline)]))
        lanes = [name.replace("MainThread", "main").replace("sacnb-", "thread ").split("_")[0] for name in threads]
        if spans := [(phase, threads.index(thread), *interval) for phase, thread, *interval in variant.timeline]:
            timelines.append((variant.marked_label, lanes, spans))
    styles = _phase_styles({span[0] for variant in result.quotable for span in variant.timeline})
    caption = result.caption + " Timings on a busy machine are withheld." * result.disturbed
    return plot_spans(timelines, styles, "ms since the call began", width, caption)


def _payback_text(result: Result, variant: Measurement) -> str:
    if variant is result.reference_variant:
        return "the reference"
    if (calls := result.payback(variant)) is not None:
        return f"pays back after {calls:,} calls" if calls else "pays back at once"
    return "never pays back" if result.verdict(variant) == "slower" else "not known to pay back"


def plot_warmup(result: Result, width: float = WIDTH) -> Plot:
    """Plot the times of each variant's first calls, its set-up time, and how many calls pay the set-up back.

    Args:
        result: A `Result`, such as from `bench`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_warmup(sacnb.bench(sacnb.load_workload("3DBall"), ["jit_trace"]))
    """
    timed = {
        result.variants.index(variant): variant for variant in result.quotable if variant.warmup and not variant.failed
    }
    plot = Plot(width, result.caption, [2])
    first, setup = plot.charts
    for row, (index, variant) in enumerate(timed.items()):
        style = series_style(index)
        first.axes.plot(range(1, len(variant.warmup) + 1), 1e3 * np.array(variant.warmup), **style)
        setup.axes.barh(row, variant.setup_seconds or 0, 0.6, color=style["color"])
    first.log_scale("y")
    variants = timed.values()
    setup.label_rows(
        [variant.marked_label for variant in variants], [_payback_text(result, variant) for variant in variants]
    )
    first.dress("Warm-up, in the bars' colours", "call", f"ms per {result.method.unit}", 1.7)
    setup.dress("Set-up, and when it pays back", "seconds")
    _say_if_withheld(first, result)
    return plot.fitted()


def timing_plots(result: Result, names: Iterable[str], width: float = WIDTH) -> Plots:
    """Return plots by name, such as "speedups" for `plot_speedups`."""
    return {name: getattr(sacnb, f"plot_{name}")(result, width) for name in names}

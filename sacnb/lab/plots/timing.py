"""Plots of benchmark results: speed-ups, samples, phases, timelines and warm-up."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from sacnb.core.text import significant
from sacnb.core.workload import DESCRIPTIONS

from ..timing.result import Result, reference_name, standing, times
from ..timing.timings import Measurement
from . import (
    BLUE,
    COMPACT_WIDTH,
    GREY,
    VERMILION,
    WIDTH,
    Plot,
    draw_spans,
    dress,
    label_rows,
    legend_beside,
    legend_height,
    literal,
    log_scale,
    note_beside,
    rows_height,
    series_style,
)
from .runs import draw_run, run_height, series_of

# Paul Tol's colour-blind-safe colours: blues for forward passes, reds for backward passes.
FORWARD_COLOURS = ("#88CCEE", "#332288", "#4477AA", "#44AA99")
BACKWARD_COLOURS = ("#CC6677", "#882255", "#AA4499", "#EE8866")
VERDICT_STYLES = {"faster": (BLUE, ">"), "slower": (VERMILION, "<"), "unclear": (GREY, "o"), "withheld": (GREY, "x")}
POINTS_PER_BLOCK = 30


def phase_colours() -> dict[str, str]:
    """Return each phase's colour, in the order in which an update runs the phases."""
    forward: dict[str, str] = {}
    backward: dict[str, str] = {}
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


def _phase_style(phase: str) -> dict:
    hatch = "///" if phase.startswith("fused") else None
    return {"facecolor": phase_colours().get(phase, "#BBBBBB"), "hatch": hatch, "edgecolor": "#555555", "linewidth": 0}


def _patches(phases: Iterable[str]) -> dict[str, Patch]:
    return {phase: Patch(**_phase_style(phase)) for phase in phases}


def _in_order(phases: set[str]) -> list[str]:
    """Sort phases in update order, with unknown phases last."""
    known = phase_colours()
    return [phase for phase in known if phase in phases] + sorted(phases - known.keys())


def _label(variant: Measurement) -> str:
    return variant.label + (" (failed)" if variant.failed else "")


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


def _draw_samples(axes: Axes, result: Result) -> None:
    handles = {}
    rounds = result.method.rounds
    for index, variant in enumerate(result.variants):
        if variant.preview or variant.rounds:
            _draw_series(axes, variant, rounds, series_style(index))
            handles[_label(variant)] = axes.lines[-1]
    heats = max(1, math.ceil(result.rounds_made / rounds))
    for heat in range(1, heats):
        axes.axvline(heat * rounds + 0.5, color=GREY, linewidth=0.8, linestyle="--")
    hint = "0: timed alone" + ("; dashes part the heats" if heats > 1 else "")
    dress(axes, "Every call, and each round's median", f"round ({hint})", f"ms per {result.method.unit}", "y")
    axes.set_xlim(-0.6, heats * rounds + 0.6)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    log_scale(axes, "y")
    legend_beside(axes, handles)


def _speedup_text(result: Result, variant: Measurement) -> str:
    """Return the text beside a variant's row: its speed-up and verdict, or why it has none."""
    speedup = result.speedup(variant)
    ratio = result.ratio_so_far(variant)
    if variant.failed:
        return "failed" + (f"; ran at {ratio:.2f}x, not ranked" if ratio else ", not ranked")
    if not ratio:
        return "verified; not compared yet"
    figure = times(speedup) if speedup else f"{significant(ratio)}x"
    verdict = standing(result, variant)
    return f"{figure}, {verdict}" if " " not in verdict else f"{figure},\n{verdict}"


def _speedup_rows(results: Mapping[str, Result]) -> dict[str, tuple[Result, Measurement]]:
    """Return the result and variant of every row of the speed-up plot, by label."""
    return {
        f"{prefix}: {variant.label}" if prefix else variant.label: (result, variant)
        for prefix, result in results.items()
        for variant in result.compared
    }


def _speedups_height(results: Mapping[str, Result]) -> float:
    rows = _speedup_rows(results)
    return max(rows_height(rows), 0.8 + 0.36 * len(rows))  # a row's text may have two lines


def _draw_speedups(axes: Axes, results: Mapping[str, Result]) -> None:
    rows = _speedup_rows(results)
    edges = [0.8, 1.25]
    for row, (result, variant) in enumerate(rows.values()):
        if not variant.failed and (ratio := result.ratio_so_far(variant)):
            _, low, high = result.speedup(variant) or (ratio, ratio, ratio)
            colour, marker = VERDICT_STYLES[result.verdict(variant)]
            axes.plot([low, high], [row, row], color=colour, linewidth=2.5, solid_capstyle="butt")
            axes.plot(ratio, row, marker, color=colour, ms=7)
            edges += [low / 1.15, high * 1.15]
        note_beside(axes, row, _speedup_text(result, variant), VERMILION if variant.failed else "black")
    axes.axvline(1, color="black", linewidth=0.8)
    log_scale(axes, "x", "x")
    axes.set_xlim(min(edges), max(edges))
    label_rows(axes, rows)
    references = {reference_name(result) for result in results.values()}
    reference = literal(references.pop()[:50], 50) if len(references) == 1 else "its own reference"
    is_busy = any(result.disturbed for result in results.values())
    dress(
        axes,
        "Speed-up, on a busy machine" if is_busy else "Speed-up, with its 95% interval",
        f"times as fast as {reference}",
    )


def _phases_of(result: Result) -> list[str]:
    return _in_order({phase for variant in result.variants for phase in variant.phases})


def _phases_height(result: Result) -> float:
    return max(rows_height(list(map(_label, result.variants))), legend_height(_phases_of(result)))


def _draw_phases(axes: Axes, result: Result) -> None:
    timed = [variant for variant in result.variants if variant.phases]
    for row, variant in enumerate(timed):
        phases = _in_order(set(variant.phases))
        # Timing the phases slows a call, so their shares are scaled to the median of uninstrumented calls.
        widths = np.array([variant.phases[phase] for phase in phases])
        widths *= (
            1e3 * (result.seconds(variant) or np.median(variant.preview or [widths.sum()])) / max(widths.sum(), 1e-12)
        )
        for phase, width, right in zip(phases, widths, widths.cumsum(), strict=True):
            axes.add_patch(Rectangle((right - width, row - 0.35), width, 0.7, **_phase_style(phase)))
    axes.autoscale_view()
    axes.set_xlim(left=0)
    label_rows(axes, list(map(_label, timed)))
    dress(axes, "Where the time goes", f"ms per {result.method.unit}")
    legend_beside(axes, _patches(_phases_of(result)))


def _samples_height(result: Result) -> float:
    return max(1.75, legend_height(list(map(_label, result.variants))))


def plot_samples(result: Result) -> Plot:
    """Plot each variant's call times and round medians. Long blocks are thinned to at most 30 points.

    Args:
        result: A `Result`, such as from `bench`.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_samples(sacnb.bench(sacnb.load_workload("3DBall"), ["fast"]))
    """
    plot = Plot(1 + _samples_height(result), caption=result.caption)
    _draw_samples(plot.subplots(), result)
    return plot


def plot_speedups(results: Result | Sequence[Result] | Mapping[str, Result], width: float = WIDTH) -> Plot:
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
    if isinstance(results, Result):
        results = {"": results}
    elif not isinstance(results, Mapping):
        results = {
            f"{number}. {result.workload.get('name')}, {result.machine.get('processor')}": result
            for number, result in enumerate(results, 1)
        }
    caption = " ".join(dict.fromkeys(result.caption for result in results.values()))
    plot = Plot(_speedups_height(results), width, caption)
    _draw_speedups(plot.subplots(), results)
    return plot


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
    plot = Plot(_phases_height(result), width, result.caption)
    _draw_phases(plot.subplots(), result)
    return plot


def _stacked(result: Result, heights: Sequence[float], width: float) -> tuple[Plot, list[Axes]]:
    """Draw the speed-ups and samples. Return the figure, and empty axes of these heights below them."""
    heights = [_speedups_height({"": result}), _samples_height(result), *heights]
    plot = Plot(sum(heights), width, result.caption)
    speedups, samples, *others = (part.subplots() for part in plot.parts(heights))
    _draw_speedups(speedups, {"": result})
    _draw_samples(samples, result)
    return plot, others


def plot_live(result: Result) -> Plot:
    """Plot the speed-ups and samples, small enough for a laptop's screen."""
    return _stacked(result, [], COMPACT_WIDTH)[0]


def plot_overview(result: Result) -> Plot:
    """Plot the speed-ups, samples and phases in one figure, with the run's time breakdown if the result has one.

    Args:
        result: A `Result`, such as from `bench` or `project`.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_overview(sacnb.bench(sacnb.load_workload("3DBall"), ["fast"]))
    """
    series = series_of(result)
    heights = [_phases_height(result), *([run_height(series)] if series else [])]
    plot, (phases, *run) = _stacked(result, heights, WIDTH)
    _draw_phases(phases, result)
    for axes in run:
        draw_run(axes, series)
    return plot


def plot_timeline(result: Result) -> Plot:
    """Plot one call of each variant, with a row per thread. Aligned bars ran, or waited, at the same time.

    Args:
        result: A `Result`, such as from `bench`.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_timeline(sacnb.bench(sacnb.load_workload("3DBall"), ["forward_threads"]))
    """
    timed = [variant for variant in result.variants if variant.timeline]
    threads = [list(dict.fromkeys(["MainThread", *sorted(span[1] for span in variant.timeline)])) for variant in timed]
    heights = [len(names) + 0.2 for names in threads] or [1]
    phases = _in_order({span[0] for variant in timed for span in variant.timeline})
    plot = Plot(max(legend_height(phases), 0.9 + 0.4 * len(heights) + 0.2 * sum(heights)), caption=result.caption)
    for axes, variant, names in zip(plot.rows(heights), timed, threads, strict=False):
        spans = ((phase, names.index(thread), start, end) for phase, thread, start, end in variant.timeline)
        draw_spans(axes, spans, _phase_style)
        label_rows(
            axes, [name.replace("MainThread", "main").replace("sacnb-", "thread ").split("_")[0] for name in names]
        )
        dress(axes, literal(variant.label, 90))
    plot.axes[-1].set_xlabel("ms since the call began")
    plot.legend(_patches(phases).values(), phases, loc="outside right center", frameon=False, fontsize=8.5)
    return plot


def _payback_text(result: Result, variant: Measurement) -> str:
    if variant is result.reference_variant:
        return "the reference"
    if (calls := result.payback(variant)) is not None:
        return f"pays back after {calls:,} calls" if calls else "pays back at once"
    return "never pays back" if result.verdict(variant) == "slower" else "not known to pay back"


def plot_warmup(result: Result) -> Plot:
    """Plot the times of each variant's first calls, its set-up time, and how many calls pay the set-up back.

    Args:
        result: A `Result`, such as from `bench`.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_warmup(sacnb.bench(sacnb.load_workload("3DBall"), ["jit_trace"]))
    """
    timed = {index: variant for index, variant in enumerate(result.variants) if variant.warmup and not variant.failed}
    labels = [variant.label for variant in timed.values()]
    plot = Plot(max(2.8, rows_height(labels)), caption=result.caption)
    first, setup = plot.subplots(1, 2)
    for row, (index, variant) in enumerate(timed.items()):
        style = series_style(index)
        first.plot(range(1, len(variant.warmup) + 1), 1e3 * np.array(variant.warmup), **style)
        setup.barh(row, variant.setup_seconds or 0, 0.6, color=style["color"])
        note_beside(setup, row, _payback_text(result, variant))
    log_scale(first, "y")
    label_rows(setup, labels)
    dress(first, "Warm-up, in the bars' colours", "call", f"ms per {result.method.unit}", "y")
    dress(setup, "Set-up, and when it pays back", "seconds")
    return plot

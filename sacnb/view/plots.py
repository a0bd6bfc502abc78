"""Plots of one comparison, or of several side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sacnb.measure.results import Result
from sacnb.measure.summary import times
from sacnb.view.figure import (
    BLUE,
    GREY,
    VERMILION,
    Plot,
    dress,
    label_rows,
    legend_beside,
    literal,
    plain_log_ticks,
    series_style,
)  # fmt: skip

# Paul Tol's colour-blind-safe colours: blues for forward passes, reds for backward passes.
PHASE_COLOURS = {
    "sampling": "#DDCC77",
    "conversion": "#999933",
    "policy forward": "#88CCEE",
    "Q forward": "#332288",
    "V forward": "#4477AA",
    "target": "#44AA99",
    "losses": "#117733",
    "policy backward + step": "#CC6677",
    "value backward + step": "#882255",
    "entropy backward + step": "#AA4499",
    "soft update": "#EE8866",
    "statistics": "#555555",
    "fused passes": "#BBCCEE",
    "fused steps": "#FFCCCC",
    "fused update": "#BBCCEE",
    "other": "#DDDDDD",
}
VERDICT_STYLES = {"faster": (BLUE, ">"), "slower": (VERMILION, "<"), "unclear": (GREY, "o")}
POINTS_PER_BLOCK = 30


def _phase_style(phase: str) -> dict:
    hatch = "///" if phase.startswith("fused") else None
    return {"facecolor": PHASE_COLOURS.get(phase, "#BBBBBB"), "hatch": hatch, "edgecolor": "#555555", "linewidth": 0}


def _phase_legend(axes: Axes, phases: set[str], columns: int = 1) -> None:
    ordered = [phase for phase in PHASE_COLOURS if phase in phases] + sorted(phases - PHASE_COLOURS.keys())
    legend_beside(axes, [Patch(**_phase_style(phase)) for phase in ordered], ordered, columns)


def _draw_samples(axes: Axes, result: Result) -> None:
    handles, labels = [], []
    for index, variant in enumerate(result.variants):
        blocks = {key + 1: block for key, block in ({-1: variant.preview} | variant.rounds).items() if block}
        if not blocks:
            continue
        style = series_style(index)
        thinned = {key: block[:: len(block) // POINTS_PER_BLOCK + 1] for key, block in blocks.items()}
        places = np.concatenate([key + np.linspace(-0.3, 0.3, len(block)) for key, block in thinned.items()])
        axes.plot(places, 1e3 * np.concatenate(list(thinned.values())), ".", color=style["color"], alpha=0.25, ms=3)
        medians = [1e3 * np.median(block) for block in blocks.values()]
        handles += axes.plot(list(blocks), medians, ms=4, linestyle=":" if variant.failed else "-", **style)
        labels.append(variant.label + " (failed)" * variant.failed)
    dress(
        axes,
        "Every call, and each round's median",
        "round (0: timed alone, while setting up)",
        f"ms per {result.method.unit}",
        "y",
    )
    axes.set_xlim(-0.6, max(result.method.rounds + 0.6, axes.get_xlim()[1]))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set_yscale("log")
    plain_log_ticks(axes.yaxis)
    legend_beside(axes, handles, labels)


def _draw_speedups(axes: Axes, results: Mapping[str, Result]) -> None:
    rows = [(prefix, result, variant) for prefix, result in results.items() for variant in result.variants[1:]]
    edges = [0.8, 1.25]
    for row, (_, result, variant) in enumerate(rows):
        speedup, verdict = result.speedup(variant), result.verdict(variant)
        if variant.failed:
            text = "failed" + (f"; ran at {speedup.estimate:.2f}x, not ranked" if speedup else ", not ranked")
        elif speedup:
            colour, marker = VERDICT_STYLES[verdict]
            axes.hlines(row, speedup.low, speedup.high, color=colour, linewidth=2.5)
            axes.plot(speedup.estimate, row, marker, color=colour, ms=7)
            text, edges = f"{times(speedup)}, {verdict}", [*edges, speedup.low / 1.1, speedup.high * 1.1]
        else:
            text = "verified; too few rounds so far"
        colour = VERMILION if variant.failed else "black"
        axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=9, color=colour)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(edges), max(edges))
    plain_log_ticks(axes.xaxis, "x")
    label_rows(axes, [f"{prefix}: {variant.label}" if prefix else variant.label for prefix, _, variant in rows])
    dress(axes, "Speed-up, with its 95% interval", "times as fast as the baseline (right is better)")


def _draw_phases(axes: Axes, result: Result, legend_columns: int) -> None:
    timed = [variant for variant in result.variants if variant.phases]
    order = {phase: place for place, phase in enumerate(PHASE_COLOURS)}
    for row, variant in enumerate(timed):
        phases = sorted(variant.phases, key=lambda phase: order.get(phase, len(order)))
        # The phase clock slows the calls that it watches, so its shares are scaled to the unwatched median.
        widths = np.array([variant.phases[phase] for phase in phases])
        widths *= 1e3 * (variant.median or np.median(variant.preview or [widths.sum()])) / max(widths.sum(), 1e-12)
        for phase, width, right in zip(phases, widths, widths.cumsum(), strict=True):
            axes.barh(row, width, 0.7, left=right - width, **_phase_style(phase))
    label_rows(axes, [variant.label + " (failed)" * variant.failed for variant in timed])
    dress(axes, "Where the time goes", f"ms per {result.method.unit}")
    _phase_legend(axes, {phase for variant in timed for phase in variant.phases}, legend_columns)


def _rows_height(rows: int) -> float:
    return 1.1 + 0.38 * max(rows, 1)


def plot_samples(result: Result) -> Plot:
    _draw_samples((plot := Plot(3.2)).subplots(), result)
    return plot


def plot_speedups(results: Result | Sequence[Result] | Mapping[str, Result]) -> Plot:
    """Several results, say from different machines, each stay relative to their own baseline."""
    if isinstance(results, Result):
        results = {"": results}
    elif not isinstance(results, Mapping):
        results = {
            f"{n}. {each.workload.get('name')}, {each.machine.get('processor')}": each
            for n, each in enumerate(results, 1)
        }
    plot = Plot(_rows_height(sum(len(result.variants[1:]) for result in results.values())))
    _draw_speedups(plot.subplots(), results)
    return plot


def plot_phases(result: Result) -> Plot:
    _draw_phases((plot := Plot(max(3.4, _rows_height(len(result.variants))))).subplots(), result, 1)
    return plot


def plot_overview(result: Result) -> Plot:
    """The speed-ups, the samples and the phases in one figure."""
    count = len(result.variants)
    heights = [_rows_height(count - 1), max(2.7, 0.8 + 0.25 * count), max(2.4, _rows_height(count))]
    plot = Plot(sum(heights) + 0.3)
    plot.suptitle(literal(result.description, 130), fontsize=9.5)
    speedups, samples, phases = (part.subplots() for part in plot.subfigures(3, height_ratios=heights))  # type: ignore[union-attr]
    _draw_speedups(speedups, {"": result})
    _draw_samples(samples, result)
    _draw_phases(phases, result, 2)
    return plot


def plot_timeline(result: Result) -> Plot:
    """One call of each variant, with a row per thread. Bars above each other ran, or waited, at the same time."""
    timed = [variant for variant in result.variants if variant.timeline]
    threads = [list(dict.fromkeys(["MainThread", *sorted(span[1] for span in variant.timeline)])) for variant in timed]
    heights = [0.45 + 0.2 * len(names) for names in threads] or [1]
    plot = Plot(max(3.4, sum(heights) + 0.9))
    panels = plot.subplots(
        len(heights), sharex=True, squeeze=False, height_ratios=[len(n) + 0.2 for n in threads] or [1]
    )[:, 0]
    for axes, variant, names in zip(panels, timed, threads, strict=False):
        bars: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for phase, thread, start, end in variant.timeline:
            bars.setdefault((phase, thread), []).append((1e3 * start, 1e3 * (end - start)))
        for (phase, thread), spans in bars.items():
            axes.broken_barh(spans, (names.index(thread) - 0.4, 0.8), **_phase_style(phase))
        label_rows(
            axes, [name.replace("MainThread", "main").replace("sacnb-", "thread ").split("_")[0] for name in names]
        )
        dress(axes, literal(variant.label, 90))
    panels[-1].set_xlabel("ms since the call began")
    phases = [phase for phase in PHASE_COLOURS if any(span[0] == phase for each in timed for span in each.timeline)]
    plot.legend(
        [Patch(**_phase_style(phase)) for phase in phases],
        phases,
        loc="outside right upper",
        frameon=False,
        fontsize=8.5,
    )
    return plot


def plot_warmup(result: Result) -> Plot:
    """The first calls, and the total time as set-up is paid back."""
    plot = Plot(3.4)
    first, total = plot.subplots(1, 2)
    calls, handles, labels = np.geomspace(1, 1e6, 60), [], []
    for index, variant in enumerate(result.variants):
        if variant.median and variant.warmup and not variant.failed:
            style = series_style(index)
            handles += first.plot(range(1, len(variant.warmup) + 1), 1e3 * np.array(variant.warmup), **style)
            total.plot(calls, (variant.setup_seconds or 0) + calls * variant.median, markevery=10, ms=4, **style)
            labels.append(variant.label)
    first.set_yscale("log")
    total.set(xscale="log", yscale="log")
    for axes in (first, total):
        plain_log_ticks(axes.yaxis)
    dress(first, "Warm-up", "call", f"ms per {result.method.unit}", "y")
    dress(total, "Pay-back: where the lines cross", "calls", "seconds in all, set-up included", "both")
    legend_beside(total, handles, labels)
    return plot

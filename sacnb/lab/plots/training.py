"""Plots of the training loop: learning curves, and a trial's speeds and timelines."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sacnb.core.text import significant
from sacnb.train.record import TRAINER

from ..trials.outcome import FLOOR, Point, Trial
from . import (
    BLUE,
    GREEN,
    GREY,
    PALETTE,
    VERMILION,
    WIDTH,
    Plot,
    draw_spans,
    dress,
    label_rows,
    legend_beside,
    note_beside,
    series_style,
)

if TYPE_CHECKING:  # `loop` imports the Unity link, which most panels do not need
    from ..training.loop import Training

SMOOTHING_EPISODES = 24
LOOP_COLOURS = {FLOOR: "#CCCCCC", "stock": GREY, "in_order": "#56B4E9", "fast": BLUE}
# Each activity's legend label and colour.
ACTIVITIES = {
    "Unity": ("Unity's step", GREEN),
    "serving": ("messages and acting", BLUE),
    "recording": ("trajectories", "#E69F00"),
    "updating": ("update", VERMILION),
    "waiting": ("waiting", "#F2F2F2"),
}


def plot_training(runs: Sequence["Training"]) -> Plot:
    """Plot return against steps and against time, with a line per run, and each variant's time by activity.

    Args:
        runs: Results of `train`. They are grouped by variant, and the first variant is drawn as the baseline.

    Returns:
        A matplotlib figure.

    Example:
        run = sacnb.train(sacnb.BallBalance(), sacnb.load_workload("3DBall"), steps=5_000)
        sacnb.plot_training([run])
    """
    from ..training.series import Curves

    variants = Curves(runs).by_variant
    plot = Plot(5.4, caption=Curves(runs).caption)
    curves, split = plot.parts([3.4, 2])
    by_step, by_time = curves.subplots(1, 2, sharey=True)
    lines = {}
    for index, (name, group) in enumerate(variants.items()):
        # The baseline's line is wide, so that it shows under a variant with an identical curve.
        style = {"color": series_style(index)["color"]} | (
            {"linewidth": 1.2} if index else {"linewidth": 4, "alpha": 0.35}
        )
        for run in group:
            steps, seconds, returns = np.reshape(run.episodes, (-1, 3)).T
            smooth = [returns[: end + 1][-SMOOTHING_EPISODES:].mean() for end in range(len(returns))]
            by_step.plot(steps, smooth, **style)
            (lines[name],) = by_time.plot(seconds, smooth, **style)
    dress(
        by_step, "Does it learn the same?", "environment steps", f"return, mean of {SMOOTHING_EPISODES} episodes", "y"
    )
    dress(by_time, "Does it learn sooner?", "seconds, without set-up", grid="y")
    legend_beside(by_time, lines)
    axes = split.subplots()
    bars = {}
    left = np.zeros(len(variants))
    for activity, colour in zip(runs[0].seconds if runs else (), PALETTE, strict=False):
        means = [np.mean([run.seconds[activity] for run in group]) for group in variants.values()]
        bars[activity] = axes.barh(range(len(means)), means, 0.6, left, color=colour)
        left = left + means
    label_rows(axes, variants)
    dress(axes, "Where a run's time goes", "seconds, mean over seeds")
    legend_beside(axes, bars)
    return plot


def plot_trial(trial: Trial, width: float = WIDTH) -> Plot:
    """Plot each loop's steps per second, with a dot per timed block and a dashed line at the floor's speed.

    Args:
        trial: The result of `trial` or `load_trial`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_trial(sacnb.trial(seconds=3))
    """
    plot = Plot(0.85 + 0.27 * max(len(trial.points), 2), width, trial.description)
    axes = plot.subplots()
    for row, point in enumerate(trial.points):
        axes.barh(row, point.steps_per_second, 0.7, color=LOOP_COLOURS[point.loop])
        axes.plot(point.blocks, [row] * len(point.blocks), ".", color="black", alpha=0.35, ms=3)
        if point.interval:
            axes.plot(point.interval, [row, row], "|-", color="black", linewidth=1)
        if floor := trial.point(FLOOR, point.num_envs):
            axes.plot([floor.steps_per_second] * 2, [row - 0.5, row + 0.5], "--", color=GREY, linewidth=1)
        note_beside(axes, row, significant(point.steps_per_second))
    axes.set_xlim(left=0)
    label_rows(axes, [point.label for point in trial.points], 30)
    dress(axes, "Steps a second, beside the floor", "agents' decisions a second, with the 95% interval")
    return plot


def _players(point: Point) -> int:
    """Return the number of players in a point's timeline."""
    return max(span[1] for span in point.timeline) + 1


def _draw_lanes(axes: Axes, point: Point) -> None:
    """Draw one point's timeline. Recorded spans cover a background of serving (trainer) or waiting (players)."""
    players = _players(point)
    end = max(span[3] for span in point.timeline)
    spans = [("waiting" if row < players else "serving", row, 0.0, end) for row in range(players + 1)]
    spans += [
        (activity, players if lane == TRAINER else lane, start, stop) for activity, lane, start, stop in point.timeline
    ]
    draw_spans(axes, spans, lambda activity: {"facecolor": ACTIVITIES[activity][1], "linewidth": 0})
    label_rows(axes, [*(f"player {number + 1}" for number in range(players)), "trainer"])
    dress(axes, f"Who waits for whom: {point.label}")


def timelines_of(trial: Trial) -> list[Point]:
    """Return the points that have a timeline, except the floor, at the latest number of environments."""
    points = [point for point in trial.points if point.timeline and point.loop != FLOOR]
    return [point for point in points if point.num_envs == points[-1].num_envs]


def plot_lanes(trial: Trial, width: float = WIDTH) -> Plot:
    """Plot a few steps of sacnb's loops, with a row per player and one for the trainer.

    Vertically aligned bars overlap in time. Only the last number of environments in the trial is drawn.

    Args:
        trial: The result of `trial` or `load_trial`.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_lanes(sacnb.trial(num_envs=2, seconds=3))
    """
    points = timelines_of(trial)
    heights = [_players(point) + 1.2 for point in points] or [1]
    plot = Plot(0.7 + 0.37 * len(heights) + 0.17 * sum(heights), width)
    for axes, point in zip(plot.rows(heights), points, strict=False):
        axes.margins(x=0)
        _draw_lanes(axes, point)
    plot.axes[-1].set_xlabel("ms; a long update is cut off", fontsize=9)
    patches = [Patch(label=label, facecolor=colour, edgecolor="#CCCCCC") for label, colour in ACTIVITIES.values()]
    plot.legend(handles=patches, loc="outside lower center", ncols=5, frameon=False, fontsize=8.5, columnspacing=1)
    return plot


def trial_plots(trial: Trial, width: float = WIDTH) -> dict[str, Plot]:
    """Return a trial's plots by name: the speeds, and the timeline if one was recorded."""
    plots = {"speeds": plot_trial(trial, width)}
    if timelines_of(trial):
        plots["timeline"] = plot_lanes(trial, width)
    return plots

"""Plots of the training loop: learning curves, and a trial's speeds and timelines."""

from collections.abc import Sequence

import numpy as np

from sacnb.core.text import significant
from sacnb.unity.record import TRAINER

from ..training.progress import Curves, Training
from ..trials.outcome import FLOOR, Point, Trial
from . import BLUE, GREEN, GREY, PALETTE, VERMILION, WIDTH, Plot, Plots, Timeline, plot_spans, series_style

SMOOTHING_EPISODES = 24
LOOP_COLOURS = {FLOOR: "#CCCCCC", "stock": GREY, "in_order": "#56B4E9", "fast": BLUE}
ACTIVITY_STYLES = {
    "Unity": {"facecolor": GREEN, "label": "Unity's step"},
    "serving": {"facecolor": BLUE, "label": "messages and acting"},
    "recording": {"facecolor": "#E69F00", "label": "trajectories"},
    "updating": {"facecolor": VERMILION, "label": "update"},
    "waiting": {"facecolor": "#EAEAEA", "label": "waiting"},
}


def plot_training(runs: Sequence[Training], width: float = WIDTH) -> Plot:
    """Plot return against steps and against time, with a line per run, and each variant's time by activity.

    Args:
        runs: Results of `train`. They are grouped by variant, and the first variant is drawn as the baseline.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        run = sacnb.train(sacnb.BallBalance(), sacnb.load_workload("3DBall"), steps=5_000)
        sacnb.plot_training([run])
    """
    variants = Curves(runs).by_variant
    plot = Plot(width, Curves(runs).caption, [2, 1])
    by_step, by_time, split = plot.charts
    lines = {}
    for index, (name, group) in enumerate(variants.items()):
        # The baseline's line is wide, so that it shows under a variant with an identical curve.
        style = {"color": series_style(index)["color"]} | (
            {"linewidth": 1.2} if index else {"linewidth": 4, "alpha": 0.35}
        )
        for run in group:
            steps, seconds, returns = np.reshape(run.episodes, (-1, 3)).T
            smooth = [returns[: end + 1][-SMOOTHING_EPISODES:].mean() for end in range(len(returns))]
            by_step.axes.plot(steps, smooth, **style)
            (lines[name],) = by_time.axes.plot(seconds, smooth, **style)
    measure = f"return, mean of {SMOOTHING_EPISODES} episodes"
    by_step.dress("Does it learn the same?", "environment steps", measure, 2.2)
    by_time.dress("Does it learn sooner?", "seconds, without set-up", measure, 2.2)
    by_time.legend(lines)
    means = {
        name: {activity: np.mean([run.seconds[activity] for run in group]) for activity in group[0].seconds}
        for name, group in variants.items()
    }
    colours = zip(runs[0].seconds if runs else (), PALETTE, strict=False)
    split.stacks(means, {activity: {"color": colour} for activity, colour in colours})
    split.dress("Where a run's time goes", "seconds, mean over seeds")
    return plot.fitted()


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
    plot = Plot(width, trial.description)
    (chart,) = plot.charts
    axes = chart.axes
    for row, point in enumerate(trial.points):
        if point not in trial.quotable:
            continue
        axes.barh(row, point.steps_per_second, 0.7, color=LOOP_COLOURS[point.loop])
        axes.plot(point.blocks, [row] * len(point.blocks), ".", color="black", alpha=0.35, ms=3)
        if point.interval:
            axes.plot(point.interval, [row, row], "|-", color="black", linewidth=1)
        if (floor := trial.point(FLOOR, point.num_envs)) and floor in trial.quotable:
            axes.plot([floor.steps_per_second] * 2, [row - 0.5, row + 0.5], "--", color=GREY, linewidth=1)
    axes.set_xlim(left=0)
    speeds = [significant(point.steps_per_second) if point in trial.quotable else "withheld" for point in trial.points]
    chart.label_rows([point.label for point in trial.points], speeds)
    chart.dress("Steps a second, beside the floor", "agents' decisions a second, with the 95% interval")
    return plot.fitted()


def _timeline(point: Point) -> Timeline:
    """Return one point's timeline. Recorded spans cover a background of serving (trainer) or waiting (players)."""
    players = max(span[1] for span in point.timeline) + 1
    end = max(span[3] for span in point.timeline)
    spans = [("waiting" if row < players else "serving", row, 0.0, end) for row in range(players + 1)]
    spans += [
        (activity, players if lane == TRAINER else lane, start, stop) for activity, lane, start, stop in point.timeline
    ]
    lanes = [f"player {number + 1}" for number in range(players)]
    return f"Who waits for whom: {point.label}", [*lanes, "trainer"], spans


def _timelines(trial: Trial) -> list[Timeline]:
    """Return the timelines of all loops but the floor, at the latest number of environments."""
    points = [point for point in trial.quotable if point.timeline and point.loop != FLOOR]
    return [_timeline(point) for point in points if point.num_envs == points[-1].num_envs]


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
    return plot_spans(_timelines(trial), ACTIVITY_STYLES, "ms; a long update is cut off", width, trial.description)


def trial_plots(trial: Trial, width: float) -> Plots:
    """Return a trial's plots by name: the speeds, and the timeline if one was recorded."""
    plots = {"speeds": plot_trial(trial, width)}
    if _timelines(trial):
        plots["timeline"] = plot_lanes(trial, width)
    return plots

"""Learning curves of training runs."""

from collections.abc import Sequence

import numpy as np

from sacnb.training.loop import Training
from sacnb.view.figure import PALETTE, Plot, dress, label_rows, legend_beside, series_style

SMOOTHING_EPISODES = 24


def training_caption(runs: Sequence[Training]) -> str:
    workloads = dict.fromkeys(f"{run.description}." for run in runs if run.description)
    return " ".join([*workloads, "Mode training."])


def by_variant(runs: Sequence[Training]) -> dict[str, list[Training]]:
    return {name: [run for run in runs if run.variant == name] for name in dict.fromkeys(run.variant for run in runs)}


def plot_training(runs: Sequence[Training]) -> Plot:
    """Return against steps and against time, one line per seed, and how the time splits."""
    variants = by_variant(runs)
    plot = Plot(5.4, caption=training_caption(runs))
    curves, split = plot.subfigures(2, height_ratios=[3.4, 2])  # type: ignore[misc]
    by_step, by_time = curves.subplots(1, 2, sharey=True)
    handles = []
    for index, own in enumerate(variants.values()):
        style = {"color": series_style(index)["color"], "linewidth": 1.2}
        if not index:  # broad, so that it still shows under a variant that learns exactly the same
            style |= {"linestyle": "-", "linewidth": 4, "alpha": 0.35}
        handles += by_time.plot([], [], **style)
        for run in own:
            steps, seconds, returns = np.array(run.episodes).reshape(-1, 3).T
            smooth = [returns[max(0, end - SMOOTHING_EPISODES) : end].mean() for end in range(1, len(returns) + 1)]
            by_step.plot(steps, smooth, **style)
            by_time.plot(seconds, smooth, **style)
    dress(
        by_step, "Does it learn the same?", "environment steps", f"return, mean of {SMOOTHING_EPISODES} episodes", "y"
    )
    dress(by_time, "Does it learn sooner?", "seconds, without set-up", grid="y")
    legend_beside(by_time, handles, list(variants))
    axes, activities = split.subplots(), list(runs[0].seconds) if runs else []
    means = np.array(
        [[np.mean([run.seconds[name] for run in own]) for own in variants.values()] for name in activities]
    )
    rights = means.cumsum(axis=0)
    bars = [
        axes.barh(range(len(variants)), *bar[:1], 0.6, left=bar[1] - bar[0], color=bar[2])
        for bar in zip(means, rights, PALETTE, strict=False)
    ]
    label_rows(axes, list(variants))
    dress(axes, "Where a run's time goes", "seconds, mean over seeds")
    legend_beside(axes, bars, activities)
    return plot

"""Learning curves, and the panel that trains the baseline beside a variant."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import ipywidgets as widgets
import numpy as np
from mlagents_envs.base_env import BaseEnv

from sacnb import markup
from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.measure.monitor import Monitor
from sacnb.measure.summary import csv_text
from sacnb.optimizations.variants import variant_name
from sacnb.text import significant
from sacnb.training.ball import BallBalance, ball_workload
from sacnb.training.loop import Training, choose_behavior, train
from sacnb.view.experiments import variant_field
from sacnb.view.export import new_folder
from sacnb.view.figure import PALETTE, Plot, dress, label_rows, legend_beside, series_style
from sacnb.view.panel import Job, Panel, row
from sacnb.view.workload_controls import field
from sacnb.workloads.workload import Workload

SMOOTHING_EPISODES = 24
MakeEnvironment = Callable[[int], BaseEnv]  # from a seed


def _by_variant(runs: Sequence[Training]) -> dict[str, list[Training]]:
    return {name: [run for run in runs if run.variant == name] for name in dict.fromkeys(run.variant for run in runs)}


def plot_training(runs: Sequence[Training]) -> Plot:
    """Return against steps and against time, one line per seed, and how the time splits."""
    plot, variants = Plot(5.4), _by_variant(runs)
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
    dress(by_time, "Does it learn sooner?", "seconds", grid="y")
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


class TrainingPanel(Panel):
    """`environments` adds tasks of your own to the menu. Each run leaves a checkpoint under `results`."""

    name = "training"

    def __init__(
        self,
        variant: str = "fast",
        steps: int = 16_000,
        seeds: int = 3,
        workload: Workload | None = None,
        environments: Mapping[str, MakeEnvironment] | None = None,
        results: PathLike = "results",
    ) -> None:
        self.workload, self.results = workload or ball_workload(), results
        self.environments = dict(environments or {}) | {
            "ball, continuous": lambda seed: BallBalance(seed=seed),
            "ball, discrete": lambda seed: BallBalance(discrete=True, seed=seed),
        }
        self.task = field(widgets.Dropdown, "task", 220, options=list(self.environments))
        self.variant = variant_field("variant", variant, 300)
        self.steps, self.seeds = (
            field(widgets.IntText, "steps", value=steps),
            field(widgets.IntText, "seeds", value=seeds),
        )
        self.saved: Path | None = None
        super().__init__(row(self.task, self.variant, self.steps, self.seeds))

    def job(self) -> Job:
        make, steps, seeds = self.environments[self.task.value], self.steps.value, self.seeds.value
        if min(steps, seeds) < 1:
            raise InputError("steps and seeds must be at least 1")
        plan = [
            (seed, name)
            for seed in range(seeds)
            for name in dict.fromkeys(["baseline", variant_name(self.variant.value)])
        ]
        self.saved = folder = new_folder(self.results, "training")

        def run_all(monitor: Monitor) -> list[Training]:
            runs: list[Training] = []
            for index, (seed, name) in enumerate(plan):
                if monitor.stopped:
                    break
                stage = monitor.part(
                    index / len(plan), (index + 1) / len(plan), f"Seed {seed}, ", lambda run: [*runs, run]
                )
                with closing(make(seed)) as env:
                    env.reset()
                    checkpoint = folder / f"{name}-{seed}" / Path(choose_behavior(env)[0]).name / "checkpoint.pt"
                    runs.append(
                        train(env, self.workload, name, steps=steps, seed=seed, checkpoint=checkpoint, monitor=stage)
                    )
                runs[-1].learner = None  # its replay buffer may be large
            return runs

        return run_all

    def figures(self, outcome: list[Training]) -> Mapping[str, Plot]:
        return {"curves": plot_training(outcome)}

    def read(self, outcome: list[Training]) -> str:
        rows = [["variant", "recent return, by seed", "steps", "seconds"]]
        for name, own in _by_variant(outcome).items():
            cells = [(f"{run.recent_return():.1f}", f"{run.steps:,}", significant(run.total_seconds, 2)) for run in own]
            rows.append([name, *(" / ".join(column) for column in zip(*cells, strict=True))])
        return markup.table(rows) + markup.paragraph(f"Checkpoints are under {self.saved}.", "quiet")

    def files(self, outcome: list[Training]) -> Mapping[str, bytes]:
        rows: list[dict[str, object]] = [
            {"variant": run.variant, "seed": run.seed, "step": step, "seconds": seconds, "return": total}
            for run in outcome
            for step, seconds, total in run.episodes
        ]
        splits = [{"variant": run.variant, "seed": run.seed, "seconds": run.seconds} for run in outcome]
        return {"episodes.csv": csv_text(rows).encode("utf-8-sig"), "times.json": json.dumps(splits).encode()}

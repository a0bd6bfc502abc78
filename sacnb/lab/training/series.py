"""Train the baseline and a variant in turn on several seeds, and report their learning curves."""

import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import msgspec
from mlagents_envs.base_env import BaseEnv

from sacnb.core.aliases import NamedValues, Names
from sacnb.core.errors import RefusedError
from sacnb.core.files import write_atomically
from sacnb.core.text import significant
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import parts_of
from sacnb.unity.observations import shapes_of

from ..jobs import Monitor, StoppedError
from ..report import Files, Report, Reported, bullets, paragraph, table
from ..stored import csv_text
from ..timing.advice import config_advice, config_lines
from ..timing.host import Subject
from ..timing.method import Method
from ..timing.workers import Workers
from .progress import Training
from .train import choose_behavior, train

HEADINGS = ["variant", "recent return, by seed", "steps", "training seconds", "set-up seconds"]
CHECKPOINTS = "*/*/checkpoint.pt"  # in a series' folder
RUNS_FILE = "curves.json"

# A series' folder is named after a digest of its settings. SAC's own settings have these places there.
DIGEST_ORDER = ("tau", "init_entcoef", "buffer_size", "buffer_init_steps", "steps_per_update", "max_steps")

MakeEnvironment = Callable[[int], BaseEnv]  # from a seed


def in_digest_order(settings: NamedValues) -> NamedValues:
    """Return a workload's settings in the order that the names of saved folders depend on."""
    names = list(settings)
    first = names[: names.index("buffer_size")]
    return {name: settings[name] for name in (*first, *DIGEST_ORDER, *names) if name in settings}


def _cells(run: Training) -> Names:
    """Return one run's table cells, in the order of `HEADINGS[1:]`."""
    recent = f"{run.recent_return():.1f}" if run.episodes else "no episode yet"
    return recent, f"{run.steps:,}", significant(run.training_seconds, 2), significant(run.seconds["set-up"], 2)


class Curves(list[Training], Reported):
    """The runs of a series so far."""

    title = "training"
    config_lines = ""

    @property
    def is_empty(self) -> bool:
        return not self

    @property
    def caption(self) -> str:
        return " ".join([*dict.fromkeys(f"{run.description}." for run in self), "Mode training."])

    @property
    def by_variant(self) -> dict[str, list[Training]]:
        return {run.label: [other for other in self if other.variant == run.variant] for run in self}

    def report(self) -> Report:
        rows = [HEADINGS]
        for name, runs in self.by_variant.items():
            rows.append([name, *map(" / ".join, zip(*map(_cells, runs), strict=True))])
        saved = [run.checkpoint for run in self if run.checkpoint and run.checkpoint.exists()]
        places = bullets((f"Checkpoint: {file}" for file in saved), "quiet")
        return Report([], [paragraph(self.caption, "quiet"), table(rows)], [*config_advice(self.config_lines), places])

    def files(self) -> Files:
        rows = []
        splits = []
        for run in self:
            identity = {"workload": run.description, "mode": "training", "variant": run.variant, "seed": run.seed}
            rows += [
                identity | {"step": step, "seconds": seconds, "return": total} for step, seconds, total in run.episodes
            ]
            splits.append(identity | {"seconds": run.seconds})
        return {"episodes.csv": csv_text(rows), "times.json": json.dumps(splits)}


def _joined(before: Training | None, after: Training) -> Training:
    """Merge a run and its continuation. The learner is dropped, because its replay buffer may be large."""
    before = before or Training(after.variant, after.seed)
    later = [(step, before.training_seconds + second, total) for step, second, total in after.episodes]
    return replace(
        after,
        updates=before.updates + after.updates,
        episodes=before.episodes + later,
        seconds={name: before.seconds[name] + seconds for name, seconds in after.seconds.items()},
        learner=None,
    )


@dataclass
class Series:
    """Training runs of the baseline and a variant on several seeds.

    Its folder has its progress, so `run` can continue after a stop or a failure, or to more steps or seeds.
    """

    make_environment: MakeEnvironment
    workload: Workload
    variant: str
    folder: Path
    steps: int
    seeds: int
    _falls_back = False  # from an engine that failed the check; each run must then find that out too
    _is_checked = False

    def __post_init__(self) -> None:
        self._read_runs()

    def _read_runs(self) -> None:
        """Read the curves so far. Without them, the runs still go on from their checkpoints."""
        saved = []
        with suppress(OSError, msgspec.MsgspecError, TypeError):
            content = (self.folder / RUNS_FILE).read_bytes()
            saved = msgspec.json.decode(content, type=list[Training], dec_hook=lambda kind, path: Path(path))
        self.runs = {(run.seed, run.variant): run for run in saved}

    def remaining(self) -> list[tuple[int, str]]:
        """Return the (seed, variant) pairs that have not reached the steps."""
        planned = product(range(self.seeds), dict.fromkeys(["baseline", self.variant]))
        return [key for key in planned if key not in self.runs or self.runs[key].steps < self.steps]

    def _check(self, workload: Workload, monitor: Monitor) -> None:
        """Raise unless the variant passes the check. A worker makes it, so that a crash spares the kernel."""
        parts_of(workload, self.variant)  # raises a refusal before a worker starts
        with Workers(monitor, reuse=True) as workers:
            baseline = workers.start_subject(workload, "baseline", Method())
            reference = baseline.call(Subject.reference)
            workers.release(baseline)
            facts = workers.start_subject(workload, self.variant, Method()).call(Subject.admit, reference)
        if facts["problem"]:
            raise RefusedError(f"{self.variant} failed the check against the baseline: {facts['problem']}")
        self._falls_back = "parts" in facts
        self._is_checked = True

    def curves(self) -> Curves:
        curves = Curves(self.runs.values())
        if self.workload.algorithm.plugin_trainer:
            curves.config_lines = config_lines(self.workload.algorithm, self.variant)
        return curves

    def _train(self, seed: int, name: str, monitor: Monitor) -> None:
        """Start or resume the run of one seed and variant."""
        before = self.runs.get((seed, name))

        def keep(run: Training) -> Curves:
            if run.learner:  # it got past its set-up
                self.runs[seed, name] = _joined(before, run)
            return self.curves()

        stage = monitor.part(0, 1, f"Seed {seed}, ", keep)
        stage.report(0, f"starting {name}")
        with closing(self.make_environment(seed)) as env:
            env.reset()
            behavior, spec = choose_behavior(env)
            if not self._is_checked and self.variant != "baseline":  # only the environment knows the shapes
                self._check(
                    self.workload.resized(**shapes_of(spec)), monitor.part(0, 0, f"Checking {self.variant} first. ")
                )
            path = self.folder / f"{name}-{seed}" / Path(behavior).name / "checkpoint.pt"
            run = train(
                env,
                self.workload,
                name,
                steps=self.steps,
                seed=seed,
                checkpoint=path,
                resume=path.exists(),
                monitor=stage,
                check=self._falls_back,
            )
            keep(run)
        stage.report(1, run.status, run)

    def run(self, monitor: Monitor) -> Curves:
        """Train the remaining runs, and return all runs so far."""
        self._read_runs()  # a stopped job may have written more while this one waited
        remaining = self.remaining()
        with suppress(StoppedError):
            for index, key in enumerate(remaining):
                try:
                    self._train(*key, monitor.step(index, len(remaining)))
                finally:
                    if self.runs:
                        content = msgspec.json.encode(list(self.runs.values()), enc_hook=str)
                        write_atomically(self.folder / RUNS_FILE, content)
        return self.curves()

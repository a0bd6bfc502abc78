"""Train the baseline and a variant in turn on several seeds, and report their learning curves."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from mlagents_envs.base_env import BaseEnv

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError, RefusedError
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import parts_of
from sacnb.unity.observations import shapes_of

from ..jobs import Monitor, StoppedError
from ..timing.advice import config_lines
from ..timing.host import Subject
from ..timing.method import Method
from ..timing.workers import Workers
from .progress import Curves, Training, load_training
from .train import choose_behavior, train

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


def variants_in(folder: Path) -> list[str]:
    """Return the variants that have a run in a series' folder."""
    return sorted({run.name.rpartition("-")[0] for run in folder.glob("*-*") if run.is_dir()})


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
        saved = Curves()
        with suppress(InputError):
            saved = load_training(self.folder / RUNS_FILE)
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
            stage.report(0, f"setting up {name}")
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
                        self.curves().save(self.folder / RUNS_FILE)
                        (self.folder / f"{self.variant}-0").mkdir(exist_ok=True)  # it tells the series' variant
        return self.curves()

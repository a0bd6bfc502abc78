"""The baseline and a variant, trained in turn on several seeds."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlagents_envs.base_env import BaseEnv

from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.queries import require_equivalence
from sacnb.training.loop import Training, choose_behavior, train
from sacnb.workloads.load import shapes_of
from sacnb.workloads.workload import Workload

MakeEnvironment = Callable[[int], BaseEnv]  # from a seed


def _joined(before: Training | None, after: Training) -> Training:
    """A run and its continuation as one, without the learner, whose replay buffer may be large."""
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
    """It keeps what has been trained, so `run` goes on after a stop or a failure, or to more steps or seeds."""

    make_environment: MakeEnvironment
    workload: Workload
    variant: str
    folder: Path
    runs: dict[tuple[int, str], Training] = field(default_factory=dict)  # by seed and variant

    def remaining(self, steps: int, seeds: int) -> list[tuple[int, str]]:
        planned = [(seed, name) for seed in range(seeds) for name in dict.fromkeys(["baseline", self.variant])]
        return [key for key in planned if key not in self.runs or self.runs[key].steps < steps]

    def _train(self, key: tuple[int, str], steps: int, monitor: Monitor, span: tuple[float, float]) -> None:
        (seed, name), before = key, self.runs.get(key)

        def keep(run: Training) -> list[Training]:
            if run.learner:  # it got past its set-up
                self.runs[key] = _joined(before, run)
            return list(self.runs.values())

        stage = monitor.part(*span, f"Seed {seed}, ", keep)
        stage.report(0, f"starting {name}")
        with closing(self.make_environment(seed)) as env:
            env.reset()
            behavior, spec = choose_behavior(env)
            if not self.runs and self.variant != "baseline":  # only the environment knows the shapes
                checking = monitor.part(span[0], span[0], f"Checking {self.variant} first. ")
                require_equivalence(self.workload.resized(**shapes_of(spec)), self.variant, checking)
            path = self.folder / f"{name}-{seed}" / Path(behavior).name / "checkpoint.pt"
            resume = path.exists()
            run = train(
                env,
                self.workload,
                name,
                steps=steps,
                seed=seed,
                checkpoint=path,
                resume=resume,
                monitor=stage,
                check=False,
            )
            keep(run)
        stage.report(1, str(run), run)

    def run(self, steps: int, seeds: int, monitor: Monitor) -> list[Training]:
        remaining = self.remaining(steps, seeds)
        with suppress(StoppedError):
            for index, key in enumerate(remaining):
                span = index / len(remaining), (index + 1) / len(remaining)
                self._train(key, steps, monitor, span)
        return list(self.runs.values())

"""What a finished or unfinished run says about itself: its settings, its timers, and what follows from both."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sacnb.errors import InputError
from sacnb.files import PathLike, read_json, user_path
from sacnb.runs.timers import MAX_MEGABYTES, RunTimes, read_timers, timers_if_any, whole_number
from sacnb.workloads.config import Behavior, Config, algorithm_for, read_config
from sacnb.workloads.description import trained_by
from sacnb.workloads.models import Shapes, shapes_in_run
from sacnb.workloads.run_folder import config_of, run_folder, was_trained
from sacnb.workloads.workload import DEFAULTS, Workload

NO_TIMERS = "it has no timers.json, which ML-Agents writes when a run ends or is stopped with Ctrl+C"
NO_CONFIG = Config({}, None, (), {})


@dataclass
class Run:
    name: str
    times: RunTimes | None
    config: Config = NO_CONFIG
    folder: Path | None = None
    notes: list[str] = field(default_factory=list)

    def require_times(self) -> RunTimes:
        if not self.times:
            raise InputError(f"{self.name}: {NO_TIMERS}")
        return self.times

    @cached_property
    def behaviors(self) -> dict[str, Behavior]:
        """Those that it trained, as far as the folder tells."""
        configured = self.config.behaviors
        return {
            name: own for name, own in configured.items() if self.folder and was_trained(self.folder, name)
        } or configured

    @cached_property
    def shapes(self) -> dict[str, Shapes]:
        return {name: shapes_in_run(self.folder, name, self.notes) for name in self.behaviors} if self.folder else {}

    @property
    def environments(self) -> int:
        return whole_number(self.config.option("env_settings", "num_envs"), 1)

    @property
    def device(self) -> str:
        """Without a choice, ML-Agents takes a GPU if it finds one, so a CUDA build of torch most likely did."""
        if chosen := self.config.option("torch_settings", "device"):
            return str(chosen).partition(":")[0]
        return "cuda" if self.times and "+cu" in self.times.torch_version else "cpu"

    def _last_step(self, behavior: str) -> int:
        with suppress(InputError, OSError, KeyError, TypeError):
            status = read_json(Path(self.folder or "") / "run_logs" / "training_status.json", MAX_MEGABYTES)
            return whole_number(status[behavior]["final_checkpoint"]["steps"], 0) if self.folder else 0
        return 0

    def _steps_by_updates(self, behavior: Behavior) -> float:
        algorithm = trained_by(behavior.trainer_type)
        updates = self.times and self.times.by_algorithm.get(algorithm.name if algorithm else "poca")
        per_update = algorithm_for(behavior.trainer_type).steps_per_update(DEFAULTS | behavior.settings)
        return updates.calls * per_update / len(self.behaviors) if updates else 0

    def steps_of(self, behavior: str) -> int:
        """In the time that the timers cover: after a resume, they start again and the step count does not."""
        configured = self.behaviors.get(behavior)
        if not (self.times and (gauge := self.times.gauge(behavior, "Step"))):
            return round(self._steps_by_updates(configured)) if configured else 0
        if gauge.summaries > 1:
            interval = (gauge.highest - gauge.lowest) / (gauge.summaries - 1)
        else:
            interval = whole_number(configured and configured.section.get("summary_freq"), round(gauge.lowest))
        return round(max(gauge.highest, self._last_step(behavior)) - max(0, gauge.lowest - interval))

    @cached_property
    def steps(self) -> int:
        """Of all behaviours. A timers file alone has their names without spaces, which serves as well."""
        gauged = [
            name.removesuffix(".Step.mean")
            for name in (self.times.gauges if self.times else ())
            if name.endswith(".Step.mean")
        ]
        return sum(map(self.steps_of, self.behaviors or gauged))

    @property
    def has_self_play(self) -> bool:
        return any(behavior.section.get("self_play") for behavior in self.behaviors.values())

    @property
    def agents_per_call(self) -> float | None:
        """In self-play the opponents act too, and their steps do not count."""
        if not (self.times and self.times.acting_calls and self.steps):
            return None
        return max(1, self.steps * (2 if self.has_self_play else 1) / self.times.acting_calls)

    def steps_per_trajectory(self, behavior: str) -> int:
        configured = self.behaviors.get(behavior)
        horizon = whole_number(configured and configured.section.get("time_horizon"), Workload.time_horizon)
        lengths = self.times and self.times.gauge(behavior, "Environment/Episode Length")
        episode = math.sqrt((lengths.lowest + 1) * (lengths.highest + 1)) if lengths else horizon
        return round(episode / math.ceil(episode / horizon))


def read_run(path: PathLike) -> Run:
    """From a run's folder, or from a timers.json alone."""
    if user_path(path).is_file():
        return Run(os.fspath(user_path(path).name), read_timers(path))
    folder = run_folder(path)
    config = read_config(file) if (file := config_of(folder)) else NO_CONFIG
    return Run(folder.resolve().name, timers_if_any(folder), config, folder)

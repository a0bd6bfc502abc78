"""How long a run would take with the plugin: the run's own counts of calls, times what each call takes here."""

import statistics
from typing import NamedTuple

from sacnb.errors import InputError
from sacnb.measure.run_figures import Part, RunProjection
from sacnb.runs.run import NO_TIMERS, Run
from sacnb.runs.timers import RunTimes, Updates
from sacnb.text import counted, significant
from sacnb.workloads.columns import MEMORIES
from sacnb.workloads.workload import Workload

# How many times as long as sacnb's baseline ML-Agents takes on the same machine: the least, usually, and the most.
USUAL_RATIOS = {"update": (0.6, 1.4, 3.0), "acting": (0.7, 2.5, 8.0)}
# What is left of a module's time in the plugin (benchmarks/modules.py). Curiosity gains more under `native`.
USUAL_SHARES = {"curiosity": 0.67, "gail": 0.75, "rnd": 0.88, "cloning": 0.5}
NATIVE_SHARES = USUAL_SHARES | {"curiosity": 0.33}
USUAL_AGENTS, MOST_AGENTS = 12, 4096
# In ML-Agents' buffer. A sensor has its observation and the next one, for the agent and for its group.
FIELDS_OF_ANY_TRAJECTORY, FIELDS_PER_SENSOR = 18, 4
CHECK_UPDATES = 12  # stock ones, in the plugin's start-up check


class Costs(NamedTuple):
    """Seconds on this machine."""

    update: float
    acting: float  # a call for the run's number of agents
    trajectory_step: float
    list_slice: float  # what ML-Agents' buffer pays for each sequence of each field
    setup: float
    is_native: bool = False


def stock_slices(workload: Workload) -> int:
    """How many slices of lists ML-Agents takes for each update."""
    fields = FIELDS_OF_ANY_TRAJECTORY + FIELDS_PER_SENSOR * len(workload.observations)
    if workload.memory_size:
        fields += len(MEMORIES)
    sequences = workload.rows // workload.steps_per_sequence
    return workload.algorithm.stock_fields_per_update(workload, fields) * sequences


def agents_to_time(run: Run) -> int:
    return min(round(run.agents_per_call or USUAL_AGENTS), MOST_AGENTS)


def updates_to_project(run: Run, workload: Workload) -> tuple[RunTimes, Updates]:
    if not run.times:
        raise InputError(NO_TIMERS)
    if run.times.used_plugin:
        raise InputError("this run used sacnb already; `sacnb compare` sets it beside another")
    if workload.trainer_type not in run.times.by_algorithm:
        raise InputError(f"this run has no {workload.algorithm.title} updates")
    return run.times, run.times.by_algorithm[workload.trainer_type]


class _Projector:
    def __init__(self, run: Run, workload: Workload, baseline: Costs, variant: Costs) -> None:
        self.run, self.workload, self.baseline, self.variant = run, workload, baseline, variant
        self.times, self.updates = updates_to_project(run, workload)
        self.steps = run.steps_of(workload.name) or run.steps
        self.share = self.steps / run.steps if run.steps else 1.0  # the timers do not tell behaviours apart
        section = run.behaviors[workload.name].section if workload.name in run.behaviors else {}
        self.modules = [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]
        if section.get("behavioral_cloning"):
            self.modules.append("cloning")
        shares = NATIVE_SHARES if variant.is_native else USUAL_SHARES
        self.modules_left = statistics.mean([shares.get(name, 1.0) for name in self.modules] or [1.0])
        # ML-Agents' time for a call, over the baseline's here. The baseline's update holds little around the optimizer.
        self.ratios = {"update": self.updates.optimizer_seconds / self.updates.calls / baseline.update}
        if self.times.acting_calls:
            self.ratios["acting"] = self.times.others["acting"] / self.times.acting_calls / baseline.acting
        self.unlike = [
            name for name, ratio in self.ratios.items() if not USUAL_RATIOS[name][0] < ratio < USUAL_RATIOS[name][2]
        ]

    def _measured(self, name: str, before: float, calls: float, cost: str, scale: float) -> Part:
        baseline, variant = (getattr(costs, cost) for costs in (self.baseline, self.variant))
        return Part(name, before, calls * variant * scale, round(calls), 1e3 * baseline, 1e3 * variant)

    def parts(self, scales: dict[str, float]) -> list[Part]:
        """`scales` say how much longer acting and the other work take on the run's machine than here."""
        times, updates, share, scale = self.times, self.updates, self.share, scales.get("update", 1)
        own = share if len(times.by_algorithm) == 1 else 1.0
        calls, updating = own * updates.calls, own * updates.loop_seconds
        modules = 0.0
        if self.modules:
            lists = calls * stock_slices(self.workload) * self.baseline.list_slice * scale
            modules = max(0.0, updating - own * updates.optimizer_seconds - lists)
        parts = [self._measured("update, with the work around it", updating - modules, calls, "update", scale)]
        if modules:
            parts.append(Part(" and ".join(self.modules), modules, modules * self.modules_left))
        if times.acting_calls:
            before, acting_calls = share * times.others["acting"], share * times.acting_calls
            parts.append(self._measured("acting", before, acting_calls, "acting", scales.get("acting", 1)))
        if self.steps:
            before = share * times.others["trajectories"]
            parts.append(self._measured("trajectories, by step", before, self.steps, "trajectory_step", scale))
        start_up = self.variant.setup * scale + CHECK_UPDATES * updates.optimizer_seconds / updates.calls
        waiting = times.others["environment"]
        parts += [Part("waiting for Unity", waiting, waiting), Part("sacnb's start-up", 0.0, start_up)]
        rest = max(0.0, times.total_seconds - sum(part.before_seconds for part in parts))
        return [*parts, Part("everything else", rest, rest)]

    def total(self, parts: list[Part]) -> float:
        """Overlap stays as it was: a threaded run shrinks like the sum of its parts, and Unity sets a floor."""
        before, after = (sum(getattr(part, moment) for part in parts) for moment in ("before_seconds", "after_seconds"))
        floor = min(self.times.stepping_seconds / self.run.environments, self.times.total_seconds)
        return max(after * self.times.total_seconds / before, floor, self.times.others["environment"])

    def assumptions(self, device: str) -> list[str]:
        run, agents = self.run, counted(agents_to_time(self.run), "agent")
        lines = [
            "It assumes that Unity and all other parts take as long as they did, and that the run had this workload."
        ]
        if run.device != device:
            lines.append(f"The run trained on {run.device}, and this variant computes on {device}.")
        for name in self.unlike:
            lines.append(
                f"The run's {name} took {significant(self.ratios[name], 2)} times as long as the baseline's here. That "
                "points to another machine or device. The range reaches from sacnb's times here to those times "
                "scaled alike."
            )
        if not self.unlike:
            lines.append("It assumes that you train on this machine, whose times are like the run's.")
        lines.append(f"Acting was timed for {agents} a call" + (", as in the run." if run.agents_per_call else "."))
        if self.modules:
            lines.append(
                f"The time of {' and '.join(self.modules)} is an estimate, since ML-Agents has no timer for it: the "
                "work around the update, less what its lists take here. "
                f"The plugin is assumed to need {self.modules_left:.0%} of that, as is usual."
            )
        if self.share < 1:
            lines.append(
                f"{self.workload.name} is assumed to take {self.share:.0%} of each part, as it did of the steps."
            )
        if self.times.threaded:
            lines.append("The run was threaded. It assumes that its parts overlap as much as they did.")
        return lines


def projection_of(
    run: Run, workload: Workload, label: str, device: str, baseline: Costs, variant: Costs
) -> RunProjection:
    projector = _Projector(run, workload, baseline, variant)
    parts = projector.parts({})
    after, bounds = projector.total(parts), None
    if projector.unlike:
        scales = {name: ratio / USUAL_RATIOS[name][1] for name, ratio in projector.ratios.items()}
        scaled = projector.total(projector.parts(scales))
        bounds = min(after, scaled), max(after, scaled)
    return RunProjection(label, projector.times.total_seconds, after, bounds, parts, projector.assumptions(device))

"""How long a run would take with the plugin: the run's own counts, and what each piece of work takes here."""

import statistics
from typing import NamedTuple

from sacnb.errors import InputError
from sacnb.measure.run_figures import Part, RunProjection, label_of
from sacnb.runs.estimate import gets_own_loop
from sacnb.runs.overlap import Burst, Cost, Loop
from sacnb.runs.run import Run
from sacnb.runs.timers import MESSAGES, RunTimes, Updates
from sacnb.text import counted, significant
from sacnb.workloads.columns import MEMORIES
from sacnb.workloads.contradictions import differences, shape_differences
from sacnb.workloads.models import guess_notes
from sacnb.workloads.workload import Workload, format_shapes

# How many times as long as sacnb's baseline ML-Agents takes on the same machine: the least, usually, and the most.
USUAL_RATIOS = {"update": (0.6, 1.4, 3.0), "acting": (0.7, 2.5, 8.0)}
# What is left of a module's time in the plugin (benchmarks/modules.py). Curiosity gains more under `native`.
USUAL_SHARES = {"curiosity": 0.68, "gail": 0.76, "rnd": 0.85, "cloning": 0.39}
NATIVE_SHARES = USUAL_SHARES | {"curiosity": 0.32}
USUAL_AGENTS, MOST_AGENTS = 12, 4096
# In ML-Agents' buffer. A sensor has its observation and the next one, for the agent and for its group.
FIELDS_OF_ANY_TRAJECTORY, FIELDS_PER_SENSOR = 18, 4
CHECK_UPDATES = 12  # stock ones, in the plugin's start-up check
# These two follow from benchmarks/projections.py.
FRAME_COST = 1.75  # of gRPC and ML-Agents' controller, as a multiple of what `collecting` takes for one player
CHECK_COST = 2  # of the start-up check, as a multiple of the update's set-up: acting and recording have theirs too
BUSY_SCALES = (0.35, 1.2)  # of the times that were taken on a busy machine
UNNAMED = ("Custom", "default_settings")


class Costs(NamedTuple):
    """Seconds on this machine."""

    update: float
    acting: float  # a call for the run's number of agents, in a tight loop
    answering: Cost  # from messages to replies
    collecting: Cost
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


def _contradictions(run: Run, workload: Workload) -> list[str]:
    """How the workload differs from what the run trained."""
    if behavior := run.behaviors.get(workload.name):
        given = workload.settings() | {"trainer_type": workload.trainer_type}
        settings = differences(given, behavior.all_settings())
        if behavior.all_settings()["trainer_type"] != workload.trainer_type:
            return settings[:1]
        return settings + shape_differences(given, run.shapes.get(workload.name, {}))
    names = list(run.behaviors) or run.gauged_behaviors
    if not names or workload.name in UNNAMED or run.require_times().gauge(workload.name, "Step"):
        return []
    return [f"it is {workload.name}, and the run trained {' and '.join(names)}"]


def updates_to_project(run: Run, workload: Workload) -> tuple[RunTimes, Updates]:
    """It raises the reason why this run cannot be projected from timings of this workload."""
    times = run.require_training()
    if problems := _contradictions(run, workload):
        raise InputError(f"what was timed is a what-if, and not this run: {'; '.join(problems)}")
    if run.fallbacks:
        raise InputError("this run fell back to ML-Agents' own update; time its config with --config")
    if times.used_plugin:
        raise InputError("this run used sacnb already; `sacnb compare` sets it beside another")
    if workload.trainer_type not in times.by_algorithm:
        raise InputError(f"this run has no {workload.algorithm.title} updates")
    return times, times.by_algorithm[workload.trainer_type]


class _Projector:
    def __init__(self, run: Run, workload: Workload, baseline: Costs, variant: Costs) -> None:
        self.run, self.workload, self.baseline, self.variant = run, workload, baseline, variant
        self.times, self.updates = updates_to_project(run, workload)
        self.steps = run.steps_of(workload.name) or run.steps
        self.share = self.steps / run.steps if run.steps else 1.0  # the timers do not tell behaviours apart
        signals = [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]
        self.modules = run.modules_of(workload.name) or signals
        shares = NATIVE_SHARES if variant.is_native else USUAL_SHARES
        self.modules_left = statistics.mean([shares.get(name, 1.0) for name in self.modules] or [1.0])
        # ML-Agents' time for a call, over the baseline's here. The baseline's update holds little around the optimizer.
        self.ratios = {"update": self.updates.optimizer_seconds / self.updates.calls / baseline.update}
        if self.times.acting_calls:
            self.ratios["acting"] = self.times.others["acting"] / self.times.acting_calls / baseline.acting
        self.unlike = [
            name for name, ratio in self.ratios.items() if not USUAL_RATIOS[name][0] < ratio < USUAL_RATIOS[name][2]
        ]

    def _updating(self, scale: float) -> list[Part]:
        updates, own = self.updates, self.share if len(self.times.by_algorithm) == 1 else 1.0
        calls, before, modules = own * updates.calls, own * updates.loop_seconds, 0.0
        if self.modules:
            lists = calls * stock_slices(self.workload) * self.baseline.list_slice * scale
            modules = max(0.0, before - own * updates.optimizer_seconds - lists)
        each = 1e3 * self.baseline.update, 1e3 * self.variant.update
        after = calls * self.variant.update * scale
        update = Part("update, with the work around it", before - modules, after, round(calls), *each)
        return [update, Part(" and ".join(self.modules), modules, modules * self.modules_left)] if modules else [update]

    def _recording(self, scale: float) -> Part:
        before = self.share * self.times.others["trajectories"]
        baseline, variant = self.baseline.trajectory_step, self.variant.trajectory_step
        after = self.steps * variant * scale if self.steps else before
        return Part("trajectories, by step", before, after, self.steps, 1e3 * baseline, 1e3 * variant)

    def _loop(self, bursts: list[Burst], scale: float) -> Loop:
        times, variant = self.times, self.variant
        frame = FRAME_COST * variant.collecting.of_one * scale
        if self.workload.has_images:  # their PNGs are decoded as in ML-Agents' worker
            frame += times.worker_seconds
        others = (1 - self.share) * times.others["acting"] / times.messages
        calls = self.share * times.acting_calls / times.messages * scale  # a message may have no agents, or two teams
        batches = zip(variant.answering, (1, times.players), strict=True)
        answering = Cost(*(calls * cost + (frame + others) * batch for cost, batch in batches))
        collecting = Cost(*(calls * cost for cost in variant.collecting))
        return Loop(times.messages, times.players, times.step_seconds, answering, collecting, bursts)

    def _serving(self, bursts: list[Burst], scale: float) -> list[Part]:
        """The rest of the loop. The trainers' bursts fill some of the time that was spent waiting."""
        times, working = self.times, sum(burst.total_seconds for burst in bursts)
        serving, waiting = times.others["acting"] + times.others[MESSAGES], times.others["environment"]
        if gets_own_loop(times) and times.messages:
            played = self._loop(bursts, scale).played()
            serving_after, loop = played.answering + played.collecting, max(played.loop, times.shortest_loop)
        else:
            saved = times.others["acting"] - times.acting_calls * self.variant.acting * scale
            serving_after = serving - self.share * saved
            loop = max(min(serving_after + working + waiting, times.loop_seconds), times.unity_seconds)
        return [
            Part("acting, messages and collecting", serving, serving_after),
            Part(label_of("environment"), waiting, max(0.0, loop - serving_after - working)),
        ]

    def parts(self, scales: dict[str, float]) -> list[Part]:
        """`scales` say how much longer acting and the other work take on the run's machine than here."""
        times, updates, scale = self.times, self.updates, scales.get("update", 1)
        updating, recording = self._updating(scale), self._recording(scale)
        trainers = times.others["trajectories"] + sum(own.loop_seconds for own in times.by_algorithm.values())
        others = max(0.0, trainers - sum(part.before_seconds for part in (*updating, recording)))
        trajectories = self.run.trajectories or updates.rounds
        bursts = [
            Burst(trajectories, recording.after_seconds),
            Burst(min(updates.rounds, trajectories), sum(part.after_seconds for part in updating)),
            Burst(min(updates.rounds, trajectories), others),
        ]
        parts = [*updating, recording, *self._serving(bursts, scales.get("acting", 1))]
        if self.share < 1:
            parts.append(Part("other behaviours' trainers", others, others))
        outside = times.total_seconds - times.loop_seconds
        check = CHECK_COST * self.variant.setup * scale + CHECK_UPDATES * updates.optimizer_seconds / updates.calls
        parts.append(Part("start-up, with sacnb's check, and export", outside, outside + check))
        rest = times.others["checkpoints"] + times.loop_breakdown().get("everything else", 0)
        return [*parts, Part("everything else", rest, rest)]

    def total(self, scales: dict[str, float]) -> float:
        return sum(part.after_seconds for part in self.parts(scales))

    def guess(self) -> str:
        shapes, observations = self.run.shapes.get(self.workload.name, {}), format_shapes(self.workload.observations)
        if self.workload.episodes:
            return ""
        if "observations" not in shapes:
            return f"That rests on a guess of the observations ({observations}), which the run's files do not tell."
        return " ".join(guess_notes(shapes).values())

    def assumptions(self, device: str, is_rough: bool) -> list[str]:
        run, agents = self.run, counted(agents_to_time(self.run), "agent")
        lines = ["It assumes that Unity's steps take as long as they did."]
        if run.was_resumed:
            lines.append(f"The run was resumed, so these times are for {run.timed_steps_text}.")
        if gets_own_loop(self.times):
            lines.append("In sacnb's loop the trainer works while Unity does, which shortens the waiting too.")
        else:
            lines.append(f"With ML-Agents {self.times.version}, the run keeps ML-Agents' own loop.")
        if run.device != device:
            lines.append(f"{run.device_sentence}, and this variant computes on {device}.")
        if is_rough:
            lines.append("Other programs kept this machine busy. For one figure, measure again when it is quiet.")
        for name in self.unlike:
            lines.append(
                f"The run's {name} took {significant(self.ratios[name], 2)} times as long as the baseline's here. That "
                "points to another machine or device. The range reaches from sacnb's times here to those times "
                "scaled alike."
            )
        if not (self.unlike or is_rough):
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
            lines.append("The run was threaded, so its parts overlapped, and they add up to more than it took.")
        return lines


def projection_of(
    run: Run, workload: Workload, label: str, device: str, baseline: Costs, variant: Costs, is_rough: bool = False
) -> RunProjection:
    projector = _Projector(run, workload, baseline, variant)
    after, others = projector.total({}), []
    if projector.unlike:
        others.append({name: ratio / USUAL_RATIOS[name][1] for name, ratio in projector.ratios.items()})
    if is_rough:
        others += [dict.fromkeys(USUAL_RATIOS, scale) for scale in BUSY_SCALES]
    totals = [after, *map(projector.total, others)]
    return RunProjection(
        label,
        projector.times.total_seconds,
        after,
        (min(totals), max(totals)) if others else None,
        projector.parts({}),
        projector.assumptions(device, is_rough),
        is_rough,
        projector.guess(),
    )

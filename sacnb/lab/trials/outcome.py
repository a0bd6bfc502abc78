"""The result of a trial: its points, conclusions, report and JSON file.

This module imports nothing of the Unity connection, so that showing a result does not load it.
"""

import math
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from sacnb.core.aliases import NamedFloats, NamedTexts, NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, read_stored
from sacnb.core.text import counted, significant

from ..report import ADVICE, Files, Report, bullets, code, facts, paragraph, summary, table
from ..stored import Number, Positive, Stored, csv_text
from ..timing.advice import config_advice
from ..timing.repeat import call, keywords, script

BLOCKS = 8  # in a whole reading
SPARE_TRAINER_CORES = 0.7
FULL_SHARE = 0.85  # of the machine's cores; beyond it, a process that is ready often waits for one
PLAYERS_SHARE = 0.25  # of the cores in use; below it, the trainer's own threads fill the machine
CHEAPER_STEP = 0.9  # of the floor's
BEYOND_NOISE = 1.25  # a loop this far above the floor shows a disturbance, however wide the intervals
FLOOR = "floor"
ROWS = (FLOOR, "stock", "in_order", "fast")
HEADINGS = [
    "environments",
    "loop",
    "steps a second",
    "95% interval",
    "of the floor",
    "Unity, loop, update",
    "trainer's cores",
    "players' cores",
]
_NOT_FIGURES = ("loop", "num_envs", "interval", "blocks", "timeline")  # for a CSV row
REMEDIES = {
    "the loop": "Python is busy with messages, acting and trajectories, so more environments add little.",
    "the update": "A faster variant, a smaller network or fewer updates for each step would help.",
}


class Note(str):
    """A remark for the trial's report, which a worker sends among its readings."""


@dataclass
class Reading:
    """A loop's speed and CPU use over the blocks timed so far. A step is one agent's decision."""

    steps_per_second: Positive
    interval: tuple[Number, Number] | None  # 95%
    blocks: list[Number]  # steps per second in each
    update_seconds: Number  # per step
    update_stall_seconds: Number  # the part of update_seconds in which the players wait
    unity_ms: Number | None  # from a reply to the player's next message, with any wait for a core
    trainer_cores: Number
    player_cores: Number
    timeline: list[tuple[str, int, Number, Number]] = field(default_factory=list)
    agents: Number | None = None  # that decide in a step of one player
    waiting: Number | None = None  # the share of time spent waiting for players; only sacnb's link sees it


@dataclass(kw_only=True)
class Point(Reading):
    """The reading for one loop and one number of environments."""

    loop: str
    num_envs: int
    disturbed: bool = False  # other programs left too few cores for it

    def __post_init__(self) -> None:
        if self.loop not in ROWS:
            raise InputError("a point has an unknown loop")

    @property
    def label(self) -> str:
        return label_of(self.loop, self.num_envs)

    @property
    def is_whole(self) -> bool:
        """Whether all blocks were timed."""
        return len(self.blocks) >= BLOCKS


def label_of(loop: str, num_envs: int) -> str:
    return f"{loop}, {counted(num_envs, 'environment')}"


@dataclass
class Trial(Stored):
    """The result of `trial`: steps per second for each loop and number of environments. Print it for a report.

    Args:
        description: The game and the settings in words.
        arguments: The arguments of `trial` that repeat it.
        machine: The system, processor, cores, memory and GPU.
        versions: The versions of sacnb, Python and the main packages.
        created: The start time in UTC, in ISO 8601 format.
        points: One `Point` per measured loop and number of environments.
        failures: The reason why each failed point could not run, by label.
        notes: Remarks for the report.
        stopped: Whether the trial ended early.
        competing_cores: The most cores that other programs used during a point, if noticeable.
        disturbed: Whether other programs left too few cores for a point.
        config_lines: The trainer config lines for the best point.
        command: The `mlagents-learn` command for the best point.
        own_code: The source of the user-defined optimizations.
        is_running: Whether points are still being timed.

    Example:
        trial = sacnb.trial("ball", seconds=5)
        print(trial.point("fast", 1).steps_per_second)
        trial.save("trial.json")
    """

    description: str
    arguments: NamedValues
    machine: NamedValues
    versions: NamedTexts
    created: str
    points: list[Point] = field(default_factory=list)
    failures: NamedTexts = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stopped: bool = False
    competing_cores: float | None = None
    disturbed: bool = False
    config_lines: str = ""
    command: str = ""
    own_code: str = ""
    is_running: bool = False

    def point(self, loop: str, num_envs: int) -> Point | None:
        return next((point for point in self.points if (point.loop, point.num_envs) == (loop, num_envs)), None)

    @property
    def quotable(self) -> list[Point]:
        """The points whose figures may be shown. If a disturbed trial marks no point, any of them may be spoiled."""
        quiet = [point for point in self.points if not point.disturbed]
        return [] if self.disturbed and quiet == self.points else quiet

    @property
    def title(self) -> str:
        return f"trial of {PureWindowsPath(str(self.arguments.get('build', 'ball'))).stem}"

    @property
    def is_empty(self) -> bool:
        return not self.points

    @property
    def exit_code(self) -> int:
        return 2 if self.failures and not self.best else 0

    def share_of_floor(self, point: Point) -> float:
        """Return a point's speed as a fraction of its floor's, or 0 without a floor."""
        floor = self.point(FLOOR, point.num_envs)
        return point.steps_per_second / floor.steps_per_second if floor else 0

    def beats_floor(self, point: Point) -> bool:
        """Return whether a point is above its floor by more than noise, for no reason that the trial measured.

        One such reason is a game whose steps cost more with the floor's actions, as when those end episodes early.
        """
        if not (floor := self.point(FLOOR, point.num_envs)):
            return False
        if floor.interval and point.interval and point.interval[0] > floor.interval[1]:
            return not (point.unity_ms and floor.unity_ms and point.unity_ms < CHEAPER_STEP * floor.unity_ms)
        return self.share_of_floor(point) > BEYOND_NOISE

    def lacks_cores(self, point: Point) -> bool:
        """Return whether the players and the trainer together filled the machine, and so waited for each other."""
        used = point.trainer_cores + point.player_cores
        cores = self.machine.get("cores")
        return (
            isinstance(cores, int | float) and used > FULL_SHARE * cores and point.player_cores > PLAYERS_SHARE * used
        )

    @property
    def why_no_verdict(self) -> str:
        """The reason why the figures support no choice, or "" if they do."""
        if self.is_running:
            return "the trial is still running"
        if self.stopped:
            return "the trial did not finish. Run it again, to its end"
        if self.disturbed:
            return "the machine was too busy. Close other programs, and measure again"
        if not self._loops:
            return "every loop failed before its timing was complete" if self.failures else "no loop was timed"
        if any(map(self.beats_floor, self._loops)):
            return (
                "a loop beat the floor, and Unity's steps do not explain that. Close other programs, and measure again"
            )
        return ""

    @property
    def _loops(self) -> list[Point]:
        """The points that may be recommended, the fastest first."""
        timed = [point for point in self.points if point.loop != FLOOR and point.interval]
        return sorted(
            (point for point in timed if point.label not in self.failures), key=lambda point: -point.steps_per_second
        )

    @property
    def best(self) -> Point | None:
        """The point to recommend, or None if there is no verdict.

        Among the points not clearly slower than the fastest, the fewest environments win, then the last loop in `ROWS`.
        """
        if self.why_no_verdict:
            return None
        loops: list[Any] = self._loops
        close = [point for point in loops if point.interval[1] >= loops[0].interval[0]]
        return min(close, key=lambda point: (point.num_envs, -ROWS.index(point.loop)))

    def shares(self, point: Point) -> NamedFloats | None:
        """Return the fractions of a point's time for Unity, the loop and the update.

        Unity's is the time in which the trainer waits for the players, and the update's that in which they wait for it.
        Return None for the floor itself, without a floor, and where a wait may have been for a core.
        """
        floor = self.point(FLOOR, point.num_envs)
        if not floor or floor is point or self.lacks_cores(point):
            return None
        unity = point.waiting
        if unity is None:  # it was not measured, so take the time that the floor's players need for as many steps
            unity = min(1.0, self.share_of_floor(point))
            if floor.unity_ms and floor.agents:  # the rest of the floor's time is Python's handling of messages
                unity = min(unity, point.steps_per_second * floor.unity_ms / 1e3 / floor.agents / floor.num_envs)
        update = min(1 - unity, point.update_stall_seconds * point.steps_per_second)
        return {"Unity": unity, "the loop": 1 - unity - update, "the update": update}

    def _speed_line(self, best: Point) -> str:
        line = f"The best choice is {best.label}, at {significant(best.steps_per_second)} steps a second."
        stock = next((point for point in self._loops if point.loop == "stock"), None)
        if stock and best.loop != "stock":
            gain = significant(best.steps_per_second / stock.steps_per_second, 2)
            line += f" That is {gain} times as fast as ML-Agents at its best ({stock.label})."
        if (fastest := self._loops[0]) is not best:
            reason = "needs fewer environments" if best.num_envs < fastest.num_envs else "is usually the faster loop"
            line += (
                f" The row {fastest.label}, made {significant(fastest.steps_per_second)}. "
                f"Their intervals overlap, so they cannot be told apart, and the choice {reason}."
            )
        return line

    def _unity_step(self, best: Point) -> str:
        """Give the time of Unity's step, from the fewest players that were timed, if each of them had a core."""
        loop = FLOOR if best.waiting is None else best.loop  # the row `stock` measures a pipe too
        point = next((point for point in self.points if point.loop == loop), None)
        if not (point and point.unity_ms and point.agents) or self.lacks_cores(point):
            return ""
        if point.num_envs > 1 and point.num_envs >= self.machine.get("cores", math.inf):
            return ""
        return f"A step of {point.agents:.0f} agents takes Unity {significant(point.unity_ms, 2)} ms."

    def _more_environments(self, best: Point) -> str:
        """Say whether more environments would help, as far as the rows tell."""
        if larger := [point.num_envs for point in self._loops if point.num_envs > best.num_envs]:
            return f"{counted(max(larger), 'environment')} were not clearly faster, so do not add any."
        spare_cores = self.machine.get("cores", math.inf) - best.trainer_cores - best.player_cores
        if not 0 < best.trainer_cores < SPARE_TRAINER_CORES or spare_cores < best.player_cores / best.num_envs:
            return ""
        more = "a build with --num-envs" if self.arguments.get("build") == "editor" else "more environments"
        return (
            f"The trainer used {best.trainer_cores:.2f} cores, so one core could serve up to "
            f"{significant(1 / best.trainer_cores, 2)}x the steps: put more training areas in the scene, or try {more}."
        )

    def _lack_of_cores(self, best: Point) -> list[str]:
        """Return the bottleneck and the remedy for a point that filled the machine."""
        return [
            f"This run is held back by too few cores. Of {self.machine['cores']:g}, the players used "
            f"{best.player_cores:.1f} and the trainer {best.trainer_cores:.1f}.",
            "More environments would only share those cores. More cores, or a lighter scene, would help.",
        ]

    @property
    def answer(self) -> list[str]:
        """The report's opening lines: the best point, its bottleneck and a remedy."""
        if not (best := self.best):
            return [f"No verdict: {self.why_no_verdict}."]
        if self.lacks_cores(best):
            return [self._speed_line(best), *self._lack_of_cores(best)]
        if not (shares := self.shares(best)):
            return [self._speed_line(best)]
        python = max("the loop", "the update", key=shares.__getitem__)
        limit = "Unity" if shares["Unity"] > 1 / 2 else python
        parts = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        advice = [self._unity_step(best)]
        if (of_floor := self.share_of_floor(best)) < 1:
            advice.append(f"A trainer that cost nothing would gain {1 / of_floor - 1:.0%}.")
        if limit == "Unity":
            advice.append(
                f"Halving Unity's step would give about {significant(1 / (1 - shares[limit] / 2), 2)}x the steps."
            )
        advice.append(REMEDIES.get(limit) or self._more_environments(best))
        bottleneck = f"This run is held back by {limit}. Its time goes to {parts}."
        return [self._speed_line(best), bottleneck, " ".join(filter(None, advice))]

    @property
    def warnings(self) -> list[str]:
        lines = [f"{label} failed: {reason}" for label, reason in self.failures.items()]
        if self.stopped:
            lines.append("The trial was stopped, so it lacks some points or blocks.")
        if self.competing_cores:
            lines.append(f"Other programs kept up to {self.competing_cores:.1f} cores busy.")
        return lines

    def _row(self, point: Point) -> list[str]:
        if point not in self.quotable:
            return [str(point.num_envs), point.loop, "withheld", *[""] * len(HEADINGS[3:])]
        has_floor = point.loop != FLOOR and self.point(FLOOR, point.num_envs) in self.quotable
        shares = ", ".join(f"{share:.0%}" for share in (self.shares(point) or {}).values()) or "too few cores"
        return [
            str(point.num_envs),
            point.loop + ("" if point.is_whole else f" ({len(point.blocks)} of {BLOCKS} blocks)"),
            significant(point.steps_per_second),
            " to ".join(map(significant, point.interval or ())),
            f"{self.share_of_floor(point):.0%}" if has_floor else "",
            shares if has_floor else "",
            f"{point.trainer_cores:.2f}",
            f"{point.player_cores:.2f}" if point.player_cores else "",  # an Editor may be out of sight
        ]

    @property
    def remarks(self) -> list[str]:
        lines = ["A step is one agent's decision. The floor gets constant actions, and learns nothing."]
        if self.best and self.share_of_floor(self.best) > BEYOND_NOISE:
            lines.append(
                "Here the floor is no limit: Unity's steps took longer with its actions than with the policy's."
            )
        return lines + self.notes

    def report(self) -> Report:
        answer = [summary(self.answer), *(paragraph(line, "notice") for line in self.warnings)]
        findings = [paragraph(self.description, "quiet"), table([HEADINGS, *map(self._row, self.points)])]
        details = [bullets(self.remarks, "quiet")]
        if self.best:
            details += config_advice(self.config_lines)
            details += paragraph(self.command and "The command for the real run:", ADVICE), code(self.command, ADVICE)
        return Report(answer, findings, details, facts("Machine", self.machine | self.versions))

    def to_dict(self) -> NamedValues:
        return super().to_dict() | {"answer": self.answer}

    def files(self) -> Files:
        rows = []
        for point in self.points:
            low, high = point.interval or (None, None)
            figures = {name: value for name, value in vars(point).items() if name not in _NOT_FIGURES}
            figures |= {"low": low, "high": high}
            if point not in self.quotable:
                figures = dict.fromkeys(figures) | {"disturbed": True}
            place = {"loop": point.loop, "num_envs": point.num_envs}
            rows.append(place | figures | {"measured": self.description})
        repeat = script(self.own_code, f"result = {call('trial', *keywords(self.arguments))}\n")
        return {"trial.csv": csv_text(rows), "trial.json": self.to_json(), "repeat.py": repeat}


def load_trial(path: PathLike) -> Trial:
    """Read a trial that `Trial.save` wrote.

    Args:
        path: The JSON file.

    Returns:
        The `Trial`.

    Example:
        print(sacnb.load_trial("trial.json"))
    """
    return read_stored(path, Trial, "trial", "points")

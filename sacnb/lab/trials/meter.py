"""Measure a running loop's steps per second, in blocks.

Learning comes in bursts, and a short run may see one too many or none. So the meter subtracts the bursts from
each block's time, and adds back the mean learning time per step.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import cycle
from statistics import median_low
from typing import Any

import numpy as np
import psutil
from scipy.special import stdtrit

from sacnb.core.aliases import Array
from sacnb.core.errors import SacnbError
from sacnb.core.interrupts import Callback
from sacnb.unity.record import TRAINER, Activity
from sacnb.unity.sockets import EDITOR_PORT, caller_of

from ..timing.machine import seconds_by_process
from ..timing.statistics import BETWEEN_PROCESSES, MIN_ROUNDS
from ..training.loop import Observer
from .outcome import BLOCKS, Reading

KEPT_TRAJECTORIES = 64
REHEARSAL_SECONDS = 0.5
# The Editor counts as paused if one round lasts this long, and this many times as long as most rounds.
PAUSE_SECONDS = 1
PAUSE_FACTOR = 20
SETTLING_ROUNDS = 2  # after a pause, every player has a step ready
ROUNDS_FOR_A_CUT = 50  # enough for every agent to make a decision
# The extent of a timeline excerpt.
STEPS_SHOWN = 12
STEPS_BEFORE_UPDATE = 9
MAX_LANES = 16


class Account(list[tuple[float, int]]):
    """A list of timed pieces of work, as (seconds, steps)."""

    @property
    def seconds_per_step(self) -> float:
        seconds, steps = np.reshape(self, (-1, 2)).sum(axis=0)
        return float(seconds / steps) if steps else 0.0

    @property
    def margin(self) -> float:
        """The half-width of the 95% interval of `seconds_per_step`, or 0 with fewer than two pieces."""
        seconds, steps = np.reshape(self, (-1, 2)).T
        if len(self) < 2 or not steps.any():
            return 0.0
        scatter = np.std(seconds - self.seconds_per_step * steps, ddof=1)
        return float(stdtrit(len(self) - 1, 0.975) * scatter / math.sqrt(len(self)) / steps.mean())


class Ledger(Observer):
    """The recording and update times of one trainer.

    `learn_from` gives the trainer a trajectory, and lets it make the updates that are then due.
    """

    def __init__(self, learn_from: Callable[[Any], object]) -> None:
        self._learn_from = learn_from
        self.recording = Account()
        self.updating = Account()
        self.steps = 0  # that its agents have made
        self.spans: list[Activity] = []  # since they were last taken
        self.trajectories: list[Any] = []
        self._steps_since_update = 0

    def record(self, work: Callback, trajectories: Iterable[Any], steps: int) -> Any:
        """Run and time `work`, and keep the first trajectories for `rehearse`."""
        start = time.perf_counter()
        outcome = work()
        end = time.perf_counter()
        self.recording.append((end - start, steps))
        self.spans.append(("recording", TRAINER, start, end))
        self._steps_since_update += steps
        if len(self.trajectories) < KEPT_TRAJECTORIES:
            self.trajectories += trajectories
        return outcome

    def update(self, work: Callable[[], bool]) -> bool:
        """Run `work`, and keep its time if it returns that it made an update."""
        start = time.perf_counter()
        has_updated = work()
        end = time.perf_counter()
        if has_updated:
            self.updating.append((end - start, self._steps_since_update))
            self.spans.append(("updating", TRAINER, start, end))
            self._steps_since_update = 0
        return has_updated

    def rehearse(self) -> None:
        """Replay the kept trajectories until the trainer has updated, so that the update time is known early."""
        trajectories = cycle(list(self.trajectories))
        end = time.monotonic() + REHEARSAL_SECONDS
        recordings = len(self.recording)
        while not self.updating or time.monotonic() < end:
            self._learn_from(next(trajectories))
        del self.recording[recordings:]  # replays have warm caches, unlike a real run
        if len(self.updating) > 1:
            del self.updating[0]  # it includes first-call overhead, and perhaps filling the buffer


class TimedLoop(ABC):
    """The interface through which `Meter` drives and observes a loop. It takes turns to run as each of `rows`."""

    def __init__(self, rows: Sequence[str], is_editor: bool = False) -> None:
        self.rows = rows
        self.row = rows[-1]
        self.is_editor = is_editor
        self.ledgers: list[Ledger] = []
        self.spans: list[Activity] = []  # since they were last taken

    @abstractmethod
    def advance(self) -> int:
        """Make one turn as `row`, and return its agents' steps. Each ledger counts those that its trainer gets."""

    def horizons(self) -> list[tuple[object, str]]:
        """Return the (object, attribute name) pairs that limit the length of trajectories."""
        return []

    def unity_clock(self) -> tuple[float, int]:
        """Return Unity's seconds and messages so far, for a loop whose players cannot be watched."""
        return 0.0, 0


def _processor_seconds(editor: int | None) -> Array:
    """Return the CPU seconds used so far, as [trainer's processes, players' processes]. `editor` is its process."""
    of_editor = seconds_by_process([editor] if editor else [])
    everyone = seconds_by_process([os.getpid()]) | of_editor
    players = set(of_editor)
    for process_id in everyone:
        with suppress(psutil.Error):
            if "--mlagents-port" in psutil.Process(process_id).cmdline():
                players |= seconds_by_process([process_id]).keys()
    playing = sum(everyone.get(process_id, 0.0) for process_id in players)
    return np.array([sum(everyone.values()) - playing, playing])


def _times(spans: Sequence[Activity], activity: str, lane: int | None = None) -> Array:
    """Return an activity's (start, end) rows, in one lane or in all. A lane is a player's number or `TRAINER`."""
    matching = [span[2:] for span in spans if span[0] == activity and lane in (None, span[1])]
    return np.reshape(matching, (-1, 2))


def hidden_seconds(spans: Sequence[Activity]) -> float:
    """Return the seconds for which a player kept working during updates, averaged over the players."""
    updates = _times(spans, "updating")
    hidden = []
    for lane in {span[1] for span in spans} - {TRAINER}:
        steps = _times(spans, "Unity", lane)
        worked_by_end = np.cumsum(steps[:, 1] - steps[:, 0])
        worked = np.column_stack([np.append(0, worked_by_end[:-1]), worked_by_end])
        hidden.append(np.diff(np.interp(updates, steps.ravel(), worked.ravel())).sum())
    return float(np.mean(hidden or [0]))


def excerpt(spans: Sequence[Activity]) -> list[Activity]:
    """Return the spans during a few steps of the first player, with times that start at 0.

    The excerpt leads up to an update, if one has enough steps before it.
    """
    starts = _times(spans, "Unity", 0)[:, 0]
    updates = _times(spans, "updating")[:, 0]
    if len(starts) < 2:
        return []
    places = [place for place in np.searchsorted(starts, updates) if place >= STEPS_BEFORE_UPDATE]
    around = places[len(places) // 2] if places else len(starts) - 2
    first = max(0, min(around, len(starts) - 2) - STEPS_BEFORE_UPDATE)
    begin = starts[first]
    end = starts[min(first + STEPS_SHOWN, len(starts) - 1)]
    end = min(end, begin + (STEPS_SHOWN + 2) * np.median(np.diff(starts)))  # a long update would dwarf the steps
    shown = [span for span in spans if span[3] > begin and span[2] < end and span[1] < MAX_LANES]
    return [
        (name, lane, float(max(start, begin) - begin), float(min(stop, end) - begin))
        for name, lane, start, stop in shown
    ]


class Meter:
    """The running totals of one row's timed blocks, from which a `Reading` is computed."""

    def __init__(self, loop: TimedLoop, seconds: float) -> None:
        self.loop = loop
        self.editor = caller_of(EDITOR_PORT) if loop.is_editor else None
        self.block_seconds = seconds / BLOCKS
        self.serving = Account()
        self.unity = Account()
        self.waiting = Account()
        self.processor = np.zeros(2)
        self.elapsed = 0.0
        self.updating = 0.0
        self.hidden = 0.0
        self.timeline: list[Activity] = []
        self.learnt: Counter[Ledger] = Counter()  # steps

    def _run_block(self) -> tuple[list[float], int]:
        """Advance the loop for one block and at least one step. Return the seconds of each round, and the steps."""
        ends = [time.perf_counter()]
        steps = 0
        while not steps or ends[-1] < ends[0] + self.block_seconds:
            steps += self.loop.advance()
            ends.append(time.perf_counter())
        return np.diff(ends).tolist(), steps

    def _cut_trajectories(self) -> None:
        """Set the horizons to 1 until every trainer has a trajectory, since episodes may outlast the warm-up."""
        horizons = [(owner, name, getattr(owner, name)) for owner, name in self.loop.horizons()]
        for owner, name, _ in horizons:
            setattr(owner, name, 1)
        for _ in range(ROUNDS_FOR_A_CUT):
            if all(ledger.trajectories for ledger in self.loop.ledgers):
                break
            self.loop.advance()
        for owner, name, horizon in horizons:
            setattr(owner, name, horizon)

    def warm_up(self) -> None:
        """Run one untimed block, and get a first update time for each trainer that has trajectories."""
        self._run_block()
        self._cut_trajectories()
        learning = [ledger for ledger in self.loop.ledgers if ledger.trajectories]
        if self.loop.ledgers and not learning:
            raise SacnbError("no agent made a second decision during the warm-up, so no update could be timed")
        for ledger in learning:
            ledger.rehearse()

    def _take_spans(self) -> list[Activity]:
        """Return and clear the spans that the loop and its ledgers have recorded."""
        spans = []
        for recorded in (self.loop.spans, *(ledger.spans for ledger in self.loop.ledgers)):
            spans += recorded
            recorded.clear()
        return spans

    def time_block(self) -> bool:
        """Let the loop settle, then time one block and add it to the totals. Return False if a pause spoiled it."""
        before = _processor_seconds(self.editor)
        start = time.perf_counter()
        for _ in range(SETTLING_ROUNDS):
            self.loop.advance()
        settling = (time.perf_counter() - start) / SETTLING_ROUNDS
        self._take_spans()
        counted = {ledger: ledger.steps for ledger in self.loop.ledgers}
        clock_before = self.loop.unity_clock()
        rounds, steps = self._run_block()
        spans = self._take_spans()
        recording, updating, unity = (np.diff(_times(spans, name)) for name in ("recording", "updating", "Unity"))
        learning = recording.sum() + updating.sum()
        usual = median_low([settling, *rounds])
        if self.loop.is_editor and max(rounds) - learning > max(PAUSE_SECONDS, PAUSE_FACTOR * usual):
            return False

        self.elapsed += time.perf_counter() - start
        self.processor += (_processor_seconds(self.editor) - before).clip(min=0)
        self.learnt.update({ledger: ledger.steps - counted.get(ledger, 0) for ledger in self.loop.ledgers})
        self.serving.append((sum(rounds) - learning, steps))
        unity_seconds, messages = np.subtract(self.loop.unity_clock(), clock_before)
        self.unity.append((unity.sum() + unity_seconds, len(unity) + int(messages)))
        if len(waits := np.diff(_times(spans, "waiting"))):
            self.waiting.append((waits.sum(), steps))
        self.updating += updating.sum()
        self.hidden += hidden_seconds(spans)
        if len(updating) or not len(_times(self.timeline, "updating")):
            self.timeline = excerpt(spans)
        return True

    def reading(self) -> Reading:
        """Return the figures for the blocks so far, with learning counted at its mean time per step."""
        all_steps = sum(steps for _, steps in self.serving)
        recording = 0.0
        updating = 0.0
        margins = [self.serving.margin]
        for ledger, steps in self.learnt.items():
            share = steps / all_steps
            recording += share * ledger.recording.seconds_per_step
            updating += share * ledger.updating.seconds_per_step
            margins += [share * ledger.recording.margin, share * ledger.updating.margin]
        seconds = self.serving.seconds_per_step + recording + updating
        factor = math.exp(math.hypot(math.hypot(*margins) / seconds, 1.96 * BETWEEN_PROCESSES))
        trainer_cores, player_cores = (self.processor / self.elapsed).tolist()
        unhidden_share = float(1 - self.hidden / self.updating) if self.updating else 1.0
        messages = sum(count for _, count in self.unity)
        return Reading(
            steps_per_second=1 / seconds,
            interval=(1 / seconds / factor, factor / seconds) if len(self.serving) >= MIN_ROUNDS else None,
            blocks=[float(1 / (serving / steps + recording + updating)) for serving, steps in self.serving],
            update_seconds=updating,
            update_stall_seconds=updating * unhidden_share,
            unity_ms=1e3 * self.unity.seconds_per_step or None,
            trainer_cores=trainer_cores,
            player_cores=player_cores,
            timeline=self.timeline,
            agents=all_steps / messages if messages else None,
            waiting=min(1.0, self.waiting.seconds_per_step / seconds) if self.waiting else None,
        )


def measure(loop: TimedLoop, seconds: float, tell: Callable[[Any], object]) -> None:
    """Warm up a loop and time its rows' blocks in turn. `tell` gets (row, reading) after each, while the loop waits."""
    meters = {row: Meter(loop, seconds) for row in loop.rows}
    tell("warming up")
    meters[loop.row].warm_up()
    for _ in range(BLOCKS):
        for row, meter in meters.items():
            loop.row = row
            while not meter.time_block():
                tell("the Editor was paused, so that block is timed again")
            tell((row, meter.reading()))

"""Times a running loop in blocks, with its learning at its true share."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

from sacnb.errors import SacnbError
from sacnb.link.players import Messages, Players
from sacnb.measure.load import seconds_by_process
from sacnb.measure.statistics import BETWEEN_PROCESSES, FEWEST_ROUNDS
from sacnb.training.ledger import Account, Ledger
from sacnb.training.reading import BLOCKS, TRAINER, Reading, Span

SETTLING_ROUNDS = 2  # after a pause, every player has a step ready
ROUNDS_FOR_A_CUT = 50  # in which every agent should have decided
STEPS_SHOWN, STEPS_BEFORE_UPDATE, MOST_LANES = 12, 9, 16  # in a timeline


class TimedLoop(ABC):
    def __init__(self) -> None:
        self.ledgers: list[Ledger] = []
        self.spans: list[Span] = []  # since they were last taken

    @abstractmethod
    def advance(self) -> int:
        """One round. It returns the number of steps, and adds those that are learnt from to the ledgers."""

    def horizons(self) -> list[tuple[object, str]]:
        """Each object and attribute that limits the length of trajectories."""
        return []

    def watch(self, players: Any) -> None:
        """Note when each of these `Players` works, and when the trainer waits for them."""

        def wait() -> list[int]:
            start, calling = time.perf_counter(), Players.wait(players)
            self.spans.append(("waiting", TRAINER, start, time.perf_counter()))
            return calling

        def listen(numbers: Sequence[int]) -> Messages:
            messages = Players.listen(players, numbers)
            for number in numbers:
                port = players.all[number].port
                self.spans.append(("Unity", number, port.replied_at, port.called_at))
            return messages

        players.wait, players.listen = wait, listen


def _processor_seconds() -> np.ndarray:
    """Of the trainer's processes, and of the players'."""
    everyone = seconds_by_process([os.getpid()])
    players: set[int] = set()
    for number in everyone:
        with suppress(psutil.Error):
            if "--mlagents-port" in psutil.Process(number).cmdline():
                players |= seconds_by_process([number]).keys()
    playing = sum(everyone.get(number, 0.0) for number in players)
    return np.array([sum(everyone.values()) - playing, playing])


def _times(spans: Sequence[Span], activity: str, lane: int | None = None) -> np.ndarray:
    own = [span[2:] for span in spans if span[0] == activity and lane in (None, span[1])]
    return np.reshape(own, (-1, 2))


def hidden_seconds(spans: Sequence[Span]) -> float:
    """How long a player went on working during the updates, on average."""
    updates, hidden = _times(spans, "updating"), []
    for lane in {span[1] for span in spans} - {TRAINER}:
        steps = _times(spans, "Unity", lane)
        worked_by_end = np.cumsum(steps[:, 1] - steps[:, 0])
        worked = np.column_stack([np.append(0, worked_by_end[:-1]), worked_by_end])
        hidden.append(np.diff(np.interp(updates, steps.ravel(), worked.ravel())).sum())
    return float(np.mean(hidden or [0]))


def excerpt(spans: Sequence[Span]) -> list[Span]:
    """A few steps of the first player, up to an update if one comes late enough. Times start from 0."""
    starts, updates = _times(spans, "Unity", 0)[:, 0], _times(spans, "updating")[:, 0]
    if len(starts) < 2:
        return []
    places = [place for place in np.searchsorted(starts, updates) if place >= STEPS_BEFORE_UPDATE]
    around = places[len(places) // 2] if places else len(starts) - 2
    first = max(0, min(around, len(starts) - 2) - STEPS_BEFORE_UPDATE)
    begin, end = starts[first], starts[min(first + STEPS_SHOWN, len(starts) - 1)]
    end = min(end, begin + (STEPS_SHOWN + 2) * np.median(np.diff(starts)))  # a long update would dwarf the steps
    shown = [span for span in spans if span[3] > begin and span[2] < end and span[1] < MOST_LANES]
    return [(name, lane, float(max(a, begin) - begin), float(min(b, end) - begin)) for name, lane, a, b in shown]


class Meter:
    def __init__(self, loop: TimedLoop, seconds: float) -> None:
        self.loop, self.block_seconds = loop, seconds / BLOCKS
        self.serving, self.unity = Account(), Account()
        self.processor, self.elapsed, self.updating, self.hidden = np.zeros(2), 0.0, 0.0, 0.0
        self.timeline: list[Span] = []

    def _run_block(self) -> tuple[float, int]:
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() < start + self.block_seconds:
            steps += self.loop.advance()
        return time.perf_counter() - start, steps

    def _cut_trajectories(self) -> None:
        """For trainers whose episodes outlast the warm-up."""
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
        self._run_block()
        self._cut_trajectories()
        learning = [ledger for ledger in self.loop.ledgers if ledger.trajectories]
        if self.loop.ledgers and not learning:
            raise SacnbError("no agent made a second decision during the warm-up, so no update could be timed")
        for ledger in learning:
            ledger.rehearse()
        for ledger in self.loop.ledgers:
            ledger.steps = 0

    def _take_spans(self) -> list[Span]:
        spans, self.loop.spans = self.loop.spans, []
        for ledger in self.loop.ledgers:
            spans += [(activity, TRAINER, start, end) for activity, start, end in ledger.spans]
            ledger.spans = []
        return spans

    def time_block(self) -> None:
        before, start = _processor_seconds(), time.perf_counter()
        counted = [ledger.steps for ledger in self.loop.ledgers]
        for _ in range(SETTLING_ROUNDS):
            self.loop.advance()
        for ledger, steps in zip(self.loop.ledgers, counted, strict=False):
            ledger.steps = steps
        self._take_spans()
        seconds, steps = self._run_block()
        self.elapsed += time.perf_counter() - start
        self.processor += (_processor_seconds() - before).clip(min=0)

        spans = self._take_spans()
        recording, updating, unity = (np.diff(_times(spans, name)) for name in ("recording", "updating", "Unity"))
        self.serving.append((seconds - recording.sum() - updating.sum(), steps))
        self.unity.append((unity.sum(), len(unity)))
        self.updating += updating.sum()
        self.hidden += hidden_seconds(spans)
        if len(updating) or not len(_times(self.timeline, "updating")):
            self.timeline = excerpt(spans)

    def reading(self) -> Reading:
        all_steps, recording, updating = sum(steps for _, steps in self.serving), 0.0, 0.0
        margins = [self.serving.margin]
        for ledger in self.loop.ledgers:
            share = ledger.steps / all_steps
            recording += share * ledger.recording.seconds_per_step
            updating += share * ledger.updating.seconds_per_step
            margins += [share * ledger.recording.margin, share * ledger.updating.margin]
        seconds = self.serving.seconds_per_step + recording + updating
        factor = math.exp(math.hypot(math.hypot(*margins) / seconds, 1.96 * BETWEEN_PROCESSES))
        trainer_cores, player_cores = (self.processor / self.elapsed).tolist()
        return Reading(
            1 / seconds,
            (1 / seconds / factor, factor / seconds) if len(self.serving) >= FEWEST_ROUNDS else None,
            [float(1 / (own / steps + recording + updating)) for own, steps in self.serving],
            updating,
            updating * float(1 - self.hidden / self.updating) if self.updating else updating,
            1e3 * self.unity.seconds_per_step or None,
            trainer_cores,
            player_cores,
            self.timeline,
        )


def measure(loop: TimedLoop, seconds: float, tell: Callable[[Any], object]) -> None:
    """`tell` gets a reading after each block, and the loop stands still until it returns."""
    meter = Meter(loop, seconds)
    tell("warming up")
    meter.warm_up()
    for _ in range(BLOCKS):
        meter.time_block()
        tell(meter.reading())

"""Search for the fastest verified variant within a time budget, then confirm it in fresh workers."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sacnb.core.aliases import NamedTexts
from sacnb.core.errors import InputError
from sacnb.core.presets import as_workload
from sacnb.core.threads import available_cores
from sacnb.core.workload import Workload
from sacnb.optimizations.catalogue import CATALOGUE
from sacnb.optimizations.variants import inexact_parts, parse, parts_of, variant_name, why_not

from ..defaults import TUNING_SECONDS
from ..jobs import Monitor, StoppedError
from .bench import Comparison, labelled, method_from, new_result
from .host import Subject
from .method import Method
from .result import Result
from .statistics import paired_speedup
from .timings import Measurement
from .workers import RemoteSubject, WorkerError, Workers

SEARCH_SHARE = 0.55
DUEL_ROUNDS = 6
DUEL_SECONDS = 0.04


def _moves() -> list[str]:
    """Return the additions to try on the best variant so far, quickest to set up first."""
    cores = available_cores()
    counts = [count for count in (1, 2, 4) if count < cores] + [cores]
    moves = [f"{setting}={count}" for setting in ("lanes", "threads") for count in counts] + ["device=cuda"]
    moves += ["products=blas", "jit_trace=update", "jit_trace=update+fork", "forward_threads+backward_threads"]
    entries = sorted(CATALOGUE.values(), key=lambda entry: entry.typical_setup_seconds)
    toggles = [entry.name for entry in entries if not entry.is_setting and not inexact_parts(entry.name)]
    whole_graphs = {"jit_script": "jit_script=update", "compile": "compile=update"}  # graphs per network gain little
    return moves + [whole_graphs.get(name, name) for name in toggles if name not in ("fork", "jit_trace")]


def _moved(variant: str, move: str) -> str:
    """Return the variant with the move added. A setting in the move replaces the variant's value for it."""
    replaced = parse(move)
    kept = [part for part in variant.split("+") if part.partition("=")[0] not in replaced]
    return "+".join([*kept, move])


@dataclass
class Search:
    """A hill-climbing search from `fast`. The best variant so far and its challenger take turns in one worker."""

    workload: Workload
    method: Method
    workers: Workers
    seconds: float
    best: str = "fast"
    skipped: NamedTexts = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def _report(self, message: str) -> None:
        self.workers.monitor.report(SEARCH_SHARE * min(1, 1 - self.remaining / self.seconds), message)

    def _subject(self, variant: str) -> RemoteSubject:
        return RemoteSubject(self.worker, Measurement(variant, variant), self.method)

    def _start(self) -> None:
        """Start a worker, record the baseline's reference outputs, and set up the best variant so far."""
        self._report("Setting up the baseline and fast")
        self.worker = self.workers.take(1)[0]
        baseline = self._subject("baseline")
        baseline.prepare(self.workload)
        self.reference = baseline.call(Subject.reference)
        baseline.drop()
        self.champion = self._subject(self.best)
        self.champion.prepare(self.workload)
        self.champion.call(Subject.admit, self.reference)  # it may fall back to torch's operators

    def _challengers(self) -> Iterator[str]:
        """Yield each valid, untried neighbour of the best variant, following `best` as it changes."""
        seen = {parts_of(self.workload, self.best)}
        while True:
            for move in _moves():
                name = _moved(self.best, move)
                if not why_not(self.workload, name) and (parts := parts_of(self.workload, name)) not in seen:
                    seen.add(parts)
                    yield variant_name(name)
                    break
            else:
                return

    def _duel(self, challenger: RemoteSubject) -> None:
        """Check a challenger and time it against the best variant. It becomes the best if it is clearly faster."""
        challenger.prepare(self.workload, self.remaining)
        if problem := challenger.call(Subject.admit, self.reference, timeout=max(self.remaining, 1))["problem"]:
            raise WorkerError(problem)
        rounds: dict[RemoteSubject, Any] = {self.champion: {}, challenger: {}}
        for number in range(DUEL_ROUNDS):
            for subject in reversed(rounds) if number % 2 else rounds:
                rounds[subject][number] = subject.timed(Subject.time_block, DUEL_SECONDS)
            speedup = paired_speedup(*rounds.values())
            if speedup and (speedup.verdict != "unclear" or speedup.estimate < 1 or self.remaining < 0):
                break
        assert speedup
        name = challenger.variant.name
        self.notes.append(f"Search: {name} ran at {speedup.estimate:.2f}x the speed of {self.best}.")
        if speedup.verdict == "faster":
            self.champion.drop()
            self.champion = challenger
            self.best = name
        else:
            challenger.drop()

    def run(self) -> None:
        """Try challengers until none is left, skipping those whose set-up exceeds the remaining budget."""
        self.workers.wait_for_turn()
        self.deadline = time.monotonic() + self.seconds  # queueing does not count against the budget
        self._start()
        for challenger in self._challengers():
            parts = parts_of(self.workload, challenger)
            needed = sum(CATALOGUE[part.partition("=")[0]].typical_setup_seconds for part in parts)
            if self.remaining < needed + 0.5:
                self.skipped[challenger] = "its set-up does not fit in what is left of the budget"
                continue
            if not self.worker.alive:
                self._start()
            self._report(f"Trying {challenger}")
            subject = self._subject(challenger)
            try:
                self._duel(subject)
            except WorkerError as error:
                out_of_time = not self.worker.alive and self.remaining <= 0
                self.skipped[challenger] = "its set-up ran past the budget" if out_of_time else f"it failed: {error}"
                if self.worker.alive:
                    subject.drop()


def _winner(result: Result, found: str) -> str:
    """Return the winner of the confirming rounds: `found`, "fast" or "baseline".

    The search's choice must beat `fast` again, in rounds that played no part in choosing it.
    """
    faster = [name for name in dict.fromkeys(["fast", found]) if result.verdict(name) == "faster"]
    if len(faster) == 2:
        return found if result.against("fast").verdict(found) == "faster" else "fast"
    return faster[0] if faster else "baseline"


def tune(
    workload: Workload | str,
    budget: float = TUNING_SECONDS,
    *,
    beside: Sequence[str] = (),
    monitor: Monitor | None = None,
    **options: Any,
) -> Result:
    """Search for the fastest verified variant, then confirm it in fresh workers.

    Args:
        workload: The network and settings to tune for, or a preset's name.
        budget: The time to spend, in seconds. The baseline and `fast` are measured even if they alone exceed it.
        beside: More variants to time in the confirming rounds, on top of the budget. They cannot win.
        monitor: Receives progress, and can stop the search.
        options: The fields of `Method`.

    Returns:
        A `Result` of the confirming rounds. Its `winner` is None after a stop or on a busy machine.

    Example:
        print(sacnb.tune(sacnb.load_workload("3DBall"), budget=60).winner)
    """
    workload = as_workload(workload)
    if not 0 < budget < math.inf:
        raise InputError(f"the budget must be a number of seconds above 0, not {budget!r}")
    method = method_from(options)
    result = replace(new_result(workload, method), stopped=True)
    with Workers(monitor) as workers:
        search = Search(workload, method, workers, SEARCH_SHARE * budget)
        with suppress(StoppedError, KeyboardInterrupt):
            search.run()
            search.worker.kill()
            if "seconds" not in options:
                method = replace(method, seconds=min(method.seconds, 0.15 * budget / method.rounds / 3))
            workers.monitor = workers.monitor.part(SEARCH_SHARE, 1, "Confirming: ")
            finalists = ["fast", search.best, *labelled(beside).values()]  # these two first, so that they share a heat
            result = Comparison(workload, finalists, method, workers, skip_refused=True).run()
    result.skipped = search.skipped | result.skipped
    if not result.disturbed:  # the search's figures come from the same busy machine
        result.notes += search.notes
    result.winner = None if result.stopped or result.disturbed else _winner(result, search.best)
    return result

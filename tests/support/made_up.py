"""Results with made-up samples, and a runner that gives them to a dashboard at the test's pace."""

import threading
import time

import pytest

import sacnb
from sacnb.lab.timing.bench import labelled, new_result
from sacnb.lab.timing.timings import Measurement
from sacnb.optimizations.catalogue import CATALOGUE

EVERYTHING = {"observations": [[5], [1, 20, 20], [3, 2]], "goals": [0], "memory_size": 4, "sequence_length": 4}
_NO_FUSED_ADAM = CATALOGUE["fused_adam"].limitation()
needs_fused_adam = pytest.mark.skipif(bool(_NO_FUSED_ADAM), reason=_NO_FUSED_ADAM or "")


def measurement(name, seconds, label=None, setup=1.0, problem=None, rounds=4):
    return Measurement(
        name,
        label or name,
        equivalent=problem is None,
        problem=problem,
        setup_seconds=setup,
        warmup=[3 * seconds, seconds],
        rounds={number: [seconds * (1 + number / 10)] * 3 for number in range(rounds)},
        phases={"sampling": seconds / 4, "losses": seconds / 2},
        timeline=[("losses", "MainThread", 0.0, seconds)],
    )


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Runner:
    """Stands in for `bench` and `tune`. With `hold_in`, a job waits in "set-up" or "rounds" for a stop or `go_on`."""

    def __init__(self):
        self.calls = []
        self.hold_in = None
        self.error = None
        self.holding = threading.Event()
        self._released = threading.Event()

    def go_on(self):
        self._released.set()

    def _hold(self, phase, monitor):
        if self.hold_in == phase:
            self._released.clear()
            self.holding.set()
            until(lambda: self._released.is_set() or monitor.stopped)
            self.holding.clear()

    def bench(self, workload, names, monitor, skip_refused=False, **options):
        self.calls.append((workload, list(names)))
        result = new_result(workload, sacnb.Method(**options))
        result.notes.append(f"This is run {len(self.calls)}.")
        seconds = 0.001 * len(self.calls)
        result.variants.append(measurement("baseline", seconds, rounds=0))
        monitor.report(0.1, "Setting up", result)
        self._hold("set-up", monitor)
        if self.error:
            raise self.error
        if not monitor.stopped:
            rows = {"baseline": "baseline"} | labelled(names)
            result.variants = [
                measurement(name, seconds / place, label) for place, (label, name) in enumerate(rows.items(), 1)
            ]
            monitor.report(0.5, "Round 4", result)
            self._hold("rounds", monitor)
        result.stopped = monitor.stopped
        return result

    def tune(self, workload, budget, beside, monitor, **options):
        result = self.bench(workload, [*beside, "fast", "fast+threads=1"], monitor, **options)
        result.winner = "fast+threads=1"
        return result

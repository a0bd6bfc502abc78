"""The code that runs in a worker process: build, check, time and profile learners."""

import cProfile
import gc
import marshal
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

import numpy as np
import torch
from torch.autograd import profiler_legacy

from sacnb.core.aliases import NamedFloats, NamedTexts, NamedValues
from sacnb.core.check import Reference, check, record_reference
from sacnb.core.clock import Span
from sacnb.core.description import register_algorithm
from sacnb.core.errors import RefusedError
from sacnb.core.plan import Plan, UpdateNote
from sacnb.core.rows import observations_in, synthetic_rows
from sacnb.core.threads import let_forks_settle
from sacnb.core.workload import Workload
from sacnb.optimizations.catalogue import FORKS, Optimization, register_entries, strategies_touched
from sacnb.optimizations.threads import busy_threads
from sacnb.optimizations.variants import build, fallible_part, own_optimizations, resolve

from .machine import peak_memory_mb
from .method import Method
from .statistics import phase_seconds

WARM_UP_CALLS = 6  # TorchScript profiles and rewrites its graphs over the first few
MIN_SAMPLES = 2
MAX_SAMPLES = 2000


class Facts(TypedDict, total=False):
    """The fields of `Measurement` that a worker has found."""

    parts: list[str]
    notes: list[str]
    threads: int
    warmup: list[float]
    setup_seconds: float
    peak_memory_mb: float
    problem: str | None
    check_errors: NamedFloats
    equivalent: bool
    exact: bool
    preview: list[float]
    phases: NamedFloats
    timeline: list[tuple]


_subjects: dict[str, "Subject"] = {}  # by variant
_uncounted_seconds: list[float] = []  # of imports that count as the next learner's set-up


def _operator_profiler() -> Any:
    """Return torch's operator profiler, or the legacy one on Windows before torch 2.5.

    In those builds, stopping the current profiler crashes the process.
    """
    if sys.platform == "win32" and torch.__version__ < "2.5":
        return profiler_legacy.profile()
    return torch.autograd.profiler.profile(use_kineto=True)


@dataclass
class Subject:
    """One variant's learner, built and warmed up, with the call to time: an update or an acting call."""

    workload: Workload
    variant: str
    method: Method

    def set_up(self, plan: Plan | None = None) -> Facts:
        """Build the learner from the variant, or from another plan for it, and warm it up."""
        method = self.method
        start = time.perf_counter()
        learner = self.learner = build(
            self.workload, plan or self.variant, method.seed, capacity=self.workload.replay_capacity
        )
        built = time.perf_counter() - start + sum(_uncounted_seconds)
        _uncounted_seconds.clear()
        learner.fill_replay(method.seed)  # generating data does not count as set-up
        self.call: Callable[[], object]
        if method.mode == "act":
            rows = synthetic_rows(self.workload, method.agents, np.random.default_rng(method.seed))
            self.divisor = 1
            self.call = partial(learner.act, observations_in(rows), rows["action_masks"], rows.get("memories"))
        else:
            self.divisor = method.updates_per_call
            self.call = partial(learner.step, self.divisor)
        warmup = self.warmup = [self.time_once() for _ in range(WARM_UP_CALLS)]
        plan = learner.plan
        notes = [note for note in plan.notes if method.mode == "update" or not isinstance(note, UpdateNote)]
        return {
            "parts": list(plan.parts),
            "notes": list(map(str, notes)),
            "threads": busy_threads(plan, self.workload),
            "warmup": warmup,
            "setup_seconds": built + self.divisor * (sum(warmup) - WARM_UP_CALLS * min(warmup)),
            "peak_memory_mb": peak_memory_mb(),  # before the check, whose copies must not count
        }

    def time_once(self) -> float:
        """Make one call, and return the seconds per update or per acting call."""
        self.learner.synchronize()
        start = time.perf_counter()
        self.call()
        self.learner.synchronize()
        return (time.perf_counter() - start) / self.divisor

    def time_for(self, seconds: float) -> list[float]:
        """Return the times of calls made for about `seconds`, within the limits on the number of samples."""
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < MIN_SAMPLES or (time.perf_counter() < end and len(samples) < MAX_SAMPLES):
            samples.append(self.time_once())
        return samples

    def timeline(self) -> list[Span]:
        """Trace one call, and return its spans with times that start at 0."""
        with self.learner.clock.recording() as spans:
            if FORKS in strategies_touched(self.learner.parts):
                spans += self._forked_spans()
            else:
                self.call()
        first = min(span.start for span in spans)
        return [Span(phase, thread, start - first, end - first) for phase, thread, start, end in spans]

    def _forked_spans(self) -> list[Span]:
        """Make one call, and return the spans of forked operators. Only torch's profiler sees their threads."""
        with _operator_profiler() as profiler, torch.profiler.record_function("sacnb call"):
            start = time.perf_counter()
            self.call()
            let_forks_settle()
        events = profiler.function_events
        call = next(event for event in events if event.name == "sacnb call")
        shift = start - call.time_range.start / 1e6
        phase = "fused update" if self.learner.plan.capture else self.workload.algorithm.forked_phase
        return [
            Span(
                phase,
                f"fork {event.thread}",
                shift + event.time_range.start / 1e6,
                shift + event.time_range.end / 1e6,
            )
            for event in events
            if event.thread != call.thread and event.name.startswith("aten::")
            if not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
        ]

    def reference(self) -> bytes:
        """Return the learner's outputs on the check's cases, pickled so that the parent need not unpack them."""
        recorded = record_reference(self.learner)
        return pickle.dumps((recorded.start, dict(recorded.outcomes)))

    def check(self, reference: bytes, when: str = "") -> Facts:
        """Compare the learner with the reference. `when` goes before the text of a problem."""
        baseline = partial(build, self.workload, seed=self.method.seed)
        result = check(self.learner, Reference(baseline, *pickle.loads(reference)))
        problem = result.problem and when + result.problem
        return {"problem": problem, "check_errors": result.errors, "equivalent": bool(result), "exact": result.exact}

    def admit(self, reference: bytes) -> Facts:
        """Check the learner. If an engine or a graph that a recipe chose fails, try again without that part."""
        facts = self.check(reference)
        part = fallible_part(self.learner.plan)
        if facts["problem"] and part and not own_optimizations(self.variant):  # user code is the likelier cause
            with suppress(RefusedError):
                plan = resolve(self.workload, self.variant, {part: f"it failed the check {facts['problem']}"})
                return self.set_up(plan) | self.check(reference)
        return facts

    def graphs(self) -> NamedTexts:
        return self.learner.graphs()

    def time_block(self, seconds: float) -> list[float]:
        """Return one round's samples. If calls are short, one untimed call comes first."""
        if min(self.warmup) < seconds / 4:
            self.call()  # refill the CPU caches after another variant's turn
        return self.time_for(seconds)

    def preview(self, seconds: float) -> Facts:
        """Time a block alone, then the mean seconds per phase. Keep the timeline of the median of three calls."""
        preview = self.time_block(seconds)
        with self.learner.clock.recording() as spans:
            samples = self.time_for(seconds)
        phases = {name: total / len(samples) / self.divisor for name, total in phase_seconds(spans).items()}
        phases["other"] = max(0.0, fmean(samples) - sum(phases.values()))
        typical = sorted((self.timeline() for _ in range(3)), key=lambda traced: max(span.end for span in traced))[1]
        plan = self.learner.plan
        seen = len({span.thread for span in spans})  # a user's optimization need not declare its threads
        threads = max(busy_threads(plan, self.workload), plan.threads * seen)
        return {"preview": preview, "phases": phases, "timeline": list(map(tuple, typical)), "threads": threads}

    def profile(self, seconds: float) -> NamedValues:
        """Run under cProfile and then torch's profiler, and return the raw data for a `Profile`."""
        with cProfile.Profile() as python:
            calls = len(self.time_for(seconds)) * self.divisor
        python.create_stats()
        with _operator_profiler() as profiler:
            for _ in range(3):
                self.time_once()
            let_forks_settle()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            trace = path.read_bytes()
        scale = 3 * self.divisor
        operators = [
            (
                event.key,
                event.count / scale,
                event.self_cpu_time_total / 1e6 / scale,
                event.cpu_time_total / 1e6 / scale,
            )
            for event in profiler.key_averages()
        ]
        return {"prof": marshal.dumps(python.stats), "calls": calls, "trace": trace, "operators": operators}


def preload() -> None:
    """Trigger the optimizer's lazy imports now, and add their time to the next learner's set-up."""
    start = time.perf_counter()
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
    _uncounted_seconds.append(time.perf_counter() - start)


def prepare(subject: Subject, own: list[Optimization]) -> Facts:
    """Register the user's algorithm and optimizations in this process, then build and warm up the variant."""
    register_algorithm(subject.workload.algorithm)  # it may be user-defined
    register_entries(own)
    _subjects[subject.variant] = subject
    return subject.set_up()


def call_subject(variant: str, request: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method of `Subject` on a prepared variant."""
    return request(_subjects[variant], *arguments)


def drop(variant: str) -> None:
    """Free a prepared variant's learner."""
    _subjects.pop(variant, None)
    gc.collect()

"""What a worker process does on request: build learners, check them, time them and profile them."""

import copy
import cProfile
import gc
import marshal
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import profiler_legacy

from sacnb.core.clock import Span
from sacnb.core.plan import Plan
from sacnb.errors import RefusedError
from sacnb.learner import Learner
from sacnb.measure import equivalence
from sacnb.measure.machine import peak_memory_mb
from sacnb.measure.statistics import phase_seconds
from sacnb.measure.timings import Method
from sacnb.optimizations.base import FORKS, Optimization, adopt, mechanisms
from sacnb.optimizations.variants import build, own_optimizations, resolve
from sacnb.workloads.columns import observations_in
from sacnb.workloads.description import register_algorithm
from sacnb.workloads.transitions import synthetic_rows
from sacnb.workloads.workload import Workload

WARM_UP_CALLS = 6  # TorchScript profiles and rewrites its graphs over the first few
FEWEST_SAMPLES, MOST_SAMPLES = 2, 2000


def _operator_profiler() -> Any:
    """In old Windows builds of torch, the current profiler crashes the process when it stops."""
    if sys.platform == "win32" and torch.__version__ < "2.5":
        return profiler_legacy.profile()
    return torch.autograd.profiler.profile(use_kineto=True)


class Paced(NamedTuple):
    """A probe whose every call needs something done first, which is not timed."""

    before: Callable[[], object]
    call: Callable[[], object]


class Subject:
    """One variant, ready to be called."""

    def __init__(self, workload: Workload, variant: str | Plan, method: Method) -> None:
        start = time.perf_counter()
        self.learner: Learner = build(workload, variant, method.seed, capacity=workload.replay_capacity)
        built = time.perf_counter() - start
        self.learner.fill_replay(method.seed)  # making up data is no part of anyone's set-up
        self.divisor = 1
        self.before: Callable[[], object] = lambda: None
        self.call: Callable[[], object]
        if method.mode == "act":
            rows = synthetic_rows(workload, method.agents, np.random.default_rng(method.seed))
            inputs = observations_in(rows), rows["action_masks"], rows.get("memories")
            self.call = lambda: self.learner.act(*inputs)
        else:
            self.divisor = method.updates_per_call
            self.call = lambda: self.learner.step(method.updates_per_call)
        self.warmup = [self.time_once() for _ in range(WARM_UP_CALLS)]
        self.setup_seconds = built + self.divisor * (sum(self.warmup) - WARM_UP_CALLS * min(self.warmup))

    def time_once(self) -> float:
        self.before()
        self.learner.synchronize()
        start = time.perf_counter()
        self.call()
        self.learner.synchronize()
        return (time.perf_counter() - start) / self.divisor

    def time_for(self, seconds: float) -> list[float]:
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < FEWEST_SAMPLES or (time.perf_counter() < end and len(samples) < MOST_SAMPLES):
            samples.append(self.time_once())
        return samples

    def timeline(self) -> list[Span]:
        with self.learner.clock.recording() as spans:
            if FORKS in mechanisms(self.learner.parts):
                spans += self._forked_spans()
            else:
                self.call()
        first = min(span.start for span in spans)
        return [span._replace(start=span.start - first, end=span.end - first) for span in spans]

    def _forked_spans(self) -> list[Span]:
        """Forks run on torch's own threads, which only its profiler can see."""
        with _operator_profiler() as profiler, torch.profiler.record_function("sacnb call"):
            start = time.perf_counter()
            self.call()
        events = profiler.function_events
        call = next(event for event in events if event.name == "sacnb call")
        shift = start - call.time_range.start / 1e6
        return [
            Span(
                self.learner.workload.algorithm.forked_phase,
                f"fork {event.thread}",
                shift + event.time_range.start / 1e6,
                shift + event.time_range.end / 1e6,
            )
            for event in events
            if event.thread != call.thread and event.name.startswith("aten::")
            if not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
        ]


class Host:
    """Each public method is a request. Replies are plain values; a reference travels as bytes."""

    def __init__(self, tell: Callable[[Any], object] = lambda value: None) -> None:
        self.subjects: dict[str, Subject] = {}
        self._preloading_seconds, self._tell = 0.0, tell

    def converse(self, work: Callable[[Callable[[Any], object]], None], own: list[Optimization]) -> None:
        """`work` gets a function for its interim replies."""
        adopt(own)
        work(self._tell)

    def preload(self) -> None:
        """Import what the baseline's set-up would. The time still counts as set-up of the next learner."""
        start = time.perf_counter()
        torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
        self._preloading_seconds = time.perf_counter() - start

    def prepare(self, workload: Workload, variant: str, method: Method, own: list[Optimization]) -> dict[str, Any]:
        register_algorithm(workload.algorithm)  # it may be the user's own
        adopt(own)
        return self._prepared(variant, Subject(workload, variant, method))

    def replace_engine(self, variant: str, problem: str, method: Method) -> dict[str, Any] | None:
        """As `prepare`, on torch's operators, after a failed check. None unless a recipe chose the engine."""
        learner = self.subjects[variant].learner
        if not learner.plan.engine or own_optimizations(variant):  # the user's own code is the likelier cause
            return None
        try:
            plan = resolve(learner.workload, variant, {learner.plan.engine.name: f"it failed the check {problem}"})
        except RefusedError:
            return None
        return self._prepared(variant, Subject(learner.workload, plan, method))

    def _prepared(self, variant: str, subject: Subject) -> dict[str, Any]:
        self.subjects[variant] = subject
        preloading, self._preloading_seconds = self._preloading_seconds, 0.0
        return {
            "parts": list(subject.learner.parts),
            "notes": list(map(str, subject.learner.notes)),
            "threads": subject.learner.plan.threads * subject.learner.plan.lanes,
            "warmup": subject.warmup,
            "setup_seconds": subject.setup_seconds + preloading,
            "peak_memory_mb": peak_memory_mb(),  # before the check, whose copies are not the variant's
        }

    def reference(self, variant: str) -> bytes:
        return pickle.dumps(equivalence.record_reference(self.subjects[variant].learner))

    def check(self, variant: str, reference: bytes) -> tuple[str | None, dict[str, float]]:
        return equivalence.check(self.subjects[variant].learner, pickle.loads(reference))

    def graphs(self, variant: str) -> dict[str, str]:
        return self.subjects[variant].learner.graphs()

    def time(self, variant: str, seconds: float) -> list[float]:
        subject = self.subjects[variant]
        if min(subject.warmup) < seconds / 4:
            subject.call()  # another variant has just had the caches
        return subject.time_for(seconds)

    def probe(self, variant: str, seconds: float, make_call: Callable[[Learner], Any]) -> float:
        """The median time of another call on the variant's learner."""
        other = copy.copy(self.subjects[variant])
        made, other.divisor = make_call(other.learner), 1
        other.before, other.call = made if isinstance(made, Paced) else (other.before, made)
        for _ in range(WARM_UP_CALLS):
            other.time_once()
        return float(np.median(other.time_for(seconds)))

    def phases(self, variant: str, seconds: float) -> dict[str, Any]:
        subject = self.subjects[variant]
        with subject.learner.clock.recording() as spans:
            samples = subject.time_for(seconds)
        phases = {name: total / len(samples) / subject.divisor for name, total in phase_seconds(spans).items()}
        phases["other"] = max(0.0, float(np.mean(samples)) - sum(phases.values()))
        typical = sorted((subject.timeline() for _ in range(3)), key=lambda own: max(span.end for span in own))[1]
        return {"phases": phases, "timeline": [tuple(span) for span in typical]}

    def profile(self, variant: str, seconds: float) -> dict[str, Any]:
        subject = self.subjects[variant]
        with cProfile.Profile() as python:
            calls = len(subject.time_for(seconds)) * subject.divisor
        python.create_stats()
        with _operator_profiler() as profiler:
            for _ in range(3):
                subject.time_once()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            trace = path.read_bytes()
        scale = 3 * subject.divisor
        operators = [
            (each.key, each.count / scale, each.self_cpu_time_total / 1e6 / scale, each.cpu_time_total / 1e6 / scale)
            for each in profiler.key_averages()
        ]
        return {"prof": marshal.dumps(python.stats), "calls": calls, "trace": trace, "operators": operators}

    def drop(self, variant: str) -> None:
        self.subjects.pop(variant, None)
        gc.collect()

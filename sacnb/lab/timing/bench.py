"""Check variants against the baseline and time them.

Each variant gets a worker process. The workers take turns in shuffled rounds, so only one computes at a time.
"""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

import psutil

from sacnb.core.errors import InputError, RefusedError, SacnbError
from sacnb.core.optimizations.variants import Variant, own_optimizations, parts_of, variant_name, why_not
from sacnb.core.text import suggestion
from sacnb.core.workload import Workload

from ..jobs import Monitor, StoppedError
from .host import Subject
from .machine import LoadMeter, describe_machine, describe_versions, is_crowded
from .own_code import own_code
from .result import Result
from .timings import Measurement, Method
from .workers import RemoteSubject, Worker, WorkerError, Workers

Variants = Iterable[Variant] | Mapping[str, Variant]  # a mapping gives each one a label
WORKER_BYTES = 2**29  # torch and the interpreter


def method_from(options: Mapping[str, Any]) -> Method:
    """Return a `Method` from keyword options; raise `InputError` for an unknown option."""
    for name in options:
        if name not in (known := Method.__dataclass_fields__):
            raise InputError(f"there is no timing option {name!r}{suggestion(name, known)}")
    return Method(**options)


def labelled(variants: Variants) -> dict[str, str]:
    """Return the variants' names by label. A variant named "baseline" in a list gets the label of the control."""
    if isinstance(variants, Mapping):
        return {label: variant_name(variant) for label, variant in variants.items()}
    names = map(variant_name, [variants] if isinstance(variants, str) else variants)
    return {"baseline (control)" if name == "baseline" else name: name for name in names}


def new_result(workload: Workload, method: Method) -> Result:
    """Return a result with no measurements that records the workload, machine, versions and time."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    settings = workload.settings()
    source = dict(workload.source)
    return Result(
        settings, source, str(workload), method, describe_machine(), describe_versions(), now, notes=[*workload.notes]
    )


class Comparison:
    """One benchmark run, which sets up, checks and times the variants and fills in `result`."""

    def __init__(
        self,
        workload: Workload,
        variants: Variants,
        method: Method,
        workers: Workers,
        skip_refused: bool = False,
    ) -> None:
        self.workload = workload
        self.method = method
        self.workers = workers
        self.checked_again: set[str] = set()
        self.result = new_result(workload, method)
        names = labelled(variants)
        self.result.skipped = {label: why for label, name in names.items() if (why := why_not(workload, name))}
        if self.result.skipped and not skip_refused:
            raise RefusedError(next(iter(self.result.skipped.values())))
        self.waiting = [Measurement(name, label) for label, name in names.items() if label not in self.result.skipped]
        self.result.own_code = own_code(entry for variant in self.waiting for entry in own_optimizations(variant.name))
        self.active: list[tuple[Measurement, RemoteSubject]] = []
        self.shuffler = random.Random(method.seed)
        self.round = 0
        fitting = int(0.8 * psutil.virtual_memory().available / (2 * workload.estimated_bytes + WORKER_BYTES))
        self.heat_size = max(2, min(method.max_workers, fitting)) - 1
        # Progress counts two units per variant: one for set-up and one for timing.
        self.done = 0.0
        self.total = (len(self.waiting) + 1) * 2.0

    def _report(self, message: str, progress: float = 0, changed: bool = False) -> None:
        self.done += progress
        self.workers.monitor.report(min(self.done / self.total, 1), message, self.result if changed else None)

    @contextmanager
    def _failing_alone(self, variant: Measurement) -> Iterator[None]:
        """Record a worker error as this variant's problem and continue; raise if the baseline failed."""
        try:
            yield
        except WorkerError as error:
            if variant.label == "baseline" and variant.name == "baseline":
                raise SacnbError(f"the baseline cannot run: {error}") from None
            variant.problem = str(error)

    def _prepare(self, variant: Measurement, subject: RemoteSubject) -> None:
        self._report(f"Setting up {variant.label}")
        vars(variant).update(subject.prepare(self.workload)._asdict())
        if self.workers.reuse:
            variant.peak_memory_mb = None  # a reused worker's peak includes earlier variants

    def _preview(self, variant: Measurement, subject: RemoteSubject) -> None:
        """Time the variant alone for the live plot, and record its phases and timeline."""
        variant.preview = subject.timed(Subject.time_block, self.method.seconds)
        vars(variant).update(subject.timed(Subject.phases, self.method.seconds))

    def _start_baseline(self) -> bytes:
        """Set up and preview the baseline, and return its pickled reference outputs."""
        baseline = Measurement("baseline", "baseline", equivalent=True)
        self._report("Starting the baseline's worker")
        with self._failing_alone(baseline):
            subject = RemoteSubject(self.workers.take(1)[0], "baseline", self.method)
            self.active.append((baseline, subject))
            self._prepare(baseline, subject)
            self._preview(baseline, subject)
            self.result.variants.append(baseline)
            self._report("Recording what the baseline computes", 1, changed=True)
            return subject.call(Subject.reference)

    def _check(self, variant: Measurement, subject: RemoteSubject, reference: bytes, when: str = "") -> None:
        """Record whether the variant matches the reference. `when` is a prefix for the problem's text."""
        problem, variant.check_errors = subject.call(Subject.check, reference)
        variant.problem = problem and when + problem
        variant.equivalent = problem is None

    def _check_again(self, reference: bytes) -> None:
        """Check the heat's variants again after timing, because some faults show only after many calls."""
        for variant, subject in self.active[1:]:
            if not variant.failed:
                self._report(f"Checking {variant.label} again")
                with self._failing_alone(variant):
                    self._check(variant, subject, reference, "after its last round, ")
                self.checked_again.add(variant.label)
        self._report("The heat is done", changed=any(variant.failed for variant, _ in self.active))

    def _admit(self, variant: Measurement, subject: RemoteSubject, reference: bytes) -> None:
        """Set up and check a variant, and add it to the heat if it passes or `time_failed` is set."""
        timed = False
        with self._failing_alone(variant):
            self._prepare(variant, subject)
            self._report(f"Checking {variant.label} against the baseline")
            self._check(variant, subject, reference)
            if variant.problem and (fallback := subject.replace_engine(variant.problem)):
                vars(variant).update(fallback._asdict())
                self._check(variant, subject, reference)
            if variant.equivalent or self.method.time_failed:
                self._preview(variant, subject)
                timed = True
        self.result.variants.append(self.waiting.pop(0))
        if timed:
            self.active.append((variant, subject))
        else:
            self.workers.release(subject)
        self._report(f"{variant.label} {'failed' if variant.failed else 'is verified'}", 1, changed=True)

    def _race(self, share: float) -> None:
        """Time the active variants for one heat of shuffled rounds. `share` is the heat's units of progress."""
        meter = LoadMeter()
        baseline = self.result.variants[0]
        for number in range(1, self.method.rounds + 1):
            blocks = []
            with meter.watching([subject.worker.process_id for _, subject in self.active]):
                for variant, subject in self.shuffler.sample(self.active, len(self.active)):
                    with self._failing_alone(variant):
                        blocks.append((variant, subject, subject.timed(Subject.time_block, self.method.seconds)))
            for variant, _, samples in blocks:
                variant.rounds[self.round] = samples
                variant.competing_cores = meter.competing_cores
                needed = max(variant.threads, baseline.threads)
                variant.disturbed = variant is not baseline and is_crowded(variant.competing_cores, needed)
            survivors = [subject for _, subject, _ in blocks]
            for _, subject in self.active:
                if subject not in survivors:
                    subject.worker.kill()
            self.active = [(variant, subject) for variant, subject in self.active if subject in survivors]
            self.round += 1
            self._report(f"Round {number} of {self.method.rounds}", share / self.method.rounds, changed=True)

    def _release(self, keep: int) -> None:
        """Release the workers of all but the first `keep` active variants."""
        while len(self.active) > keep:
            self.workers.release(self.active.pop()[1])

    def run(self) -> Result:
        """Measure all variants and return the result, which is partial after a stop.

        Variants that exceed `max_workers` or the free memory run in groups (heats), each interleaved with the baseline.
        """
        try:
            reference = self._start_baseline()
            while self.waiting or not self.round:
                heat = self.waiting[: self.heat_size]
                self._report("Starting workers")
                for variant, worker in zip(heat, self.workers.take(len(heat)), strict=True):
                    self._admit(variant, RemoteSubject(worker, variant.name, self.method), reference)
                self._race(share=len(heat) + (not self.round))
                self._check_again(reference)
                self._release(keep=1)
            self._release(keep=0)
        except (StoppedError, KeyboardInterrupt):
            self.result.stopped = True
        except SacnbError as error:
            if not self.round:
                raise
            self.result.stopped = True  # keep the rounds that there are
            self.result.notes.append(f"It ended because {error}")
        timed = (variant.label for variant, _ in self.active[1:] if variant.rounds and not variant.failed)
        if unchecked := [label for label in timed if label not in self.checked_again]:
            self.result.notes.append(f"The stop came before the second check of {', '.join(unchecked)}.")
        self.result.skipped |= {variant.label: "the run was stopped first" for variant in self.waiting}
        return self.result


def bench(
    workload: Workload,
    variants: Variants = ("fast",),
    *,
    monitor: Monitor | None = None,
    skip_refused: bool = False,
    reuse_workers: bool = False,
    **options: Any,
) -> Result:
    """Check each variant against the baseline, then time it.

    Args:
        workload: The network and settings to time, as from `load_workload`.
        variants: Variants such as "fast" or "jit_script+fork", or a mapping from labels to variants.
        monitor: Receives progress, and can stop the run.
        skip_refused: List a variant that cannot run on this workload as skipped, instead of raising `RefusedError`.
        reuse_workers: Reuse worker processes, which saves start-ups with many variants. Peak memory is then not
            reported, and set-up times leave out shared imports.
        options: The fields of `Method`, such as `rounds` or `mode`.

    Returns:
        A `Result`. After a stop or an interrupt it is partial, and `stopped` is set.

    Example:
        print(sacnb.bench(sacnb.load_workload("3DBall"), ["fast", "jit_script+fork"], rounds=6))
    """
    with Workers(monitor or Monitor(), reuse_workers) as workers:
        return Comparison(workload, variants, method_from(options), workers, skip_refused).run()


def _prepared(worker: Worker, workload: Workload, variant: str) -> RemoteSubject:
    """Set up a variant in the worker with the default `Method`, and return its client."""
    worker.monitor.report(0, f"Setting up {variant}")
    subject = RemoteSubject(worker, variant, Method())
    subject.prepare(workload)
    return subject


def graphs_of(workload: Workload, variant: str, monitor: Monitor) -> dict[str, str]:
    """Return the TorchScript of each pass that has any. A worker builds it, so a stop takes effect at once."""
    parts_of(workload, variant)  # raises a refusal before a worker starts
    with Workers(monitor) as workers:
        return _prepared(workers.take(1)[0], workload, variant).call(Subject.graphs)


def require_equivalence(workload: Workload, variant: str, monitor: Monitor) -> None:
    """Raise unless the variant passes the check in a worker."""
    parts_of(workload, variant)  # raises a refusal before a worker starts
    with Workers(monitor) as workers:
        (worker,) = workers.take(1)
        reference = _prepared(worker, workload, "baseline").call(Subject.reference)
        try:
            problem = _prepared(worker, workload, variant).call(Subject.check, reference).problem
        except WorkerError as error:
            problem = str(error)
    if problem:
        raise RefusedError(f"{variant} failed the check against the baseline: {problem}")

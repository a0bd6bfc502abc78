"""Check variants against the baseline and time them.

Each variant gets a worker process. The workers take turns in shuffled rounds, so only one computes at a time.
"""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

from sacnb.core.aliases import NamedTexts
from sacnb.core.errors import InputError, RefusedError, SacnbError
from sacnb.core.footprint import estimated_bytes, require_memory
from sacnb.core.presets import as_workload
from sacnb.core.text import suggestion
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import Variant, own_optimizations, variant_name, why_not

from ..jobs import Monitor, StoppedError
from .host import Subject
from .machine import LoadMeter, is_crowded, provenance
from .method import Method
from .own_code import own_code
from .result import Result
from .timings import CHANGES_MATHS, Measurement
from .workers import RemoteSubject, Worker, WorkerError, Workers

Variants = Iterable[Variant] | Mapping[str, Variant]  # a mapping gives each one a label
WORKER_BYTES = 2**29  # torch and the interpreter


def method_from(options: Mapping[str, Any]) -> Method:
    """Return a `Method` from keyword options; raise `InputError` for an unknown option."""
    for name in options:
        if name not in (known := Method.__dataclass_fields__):
            raise InputError(f"there is no timing option {name!r}{suggestion(name, known)}")
    return Method(**options)


def labelled(variants: Variants) -> NamedTexts:
    """Return the variants' names by label. A variant named "baseline" in a list gets the label of the control."""
    if isinstance(variants, Mapping):
        return {label: variant_name(variant) for label, variant in variants.items()}
    names = map(variant_name, [variants] if isinstance(variants, str) else variants)
    return {"baseline (control)" if name == "baseline" else name: name for name in names}


def new_result(workload: Workload, method: Method) -> Result:
    """Return a result with no measurements that records the workload, machine, versions and time."""
    source = dict(workload.source)
    return Result(workload.settings(), source, str(workload), method, notes=[*workload.notes], **provenance())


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
        require_memory(workload)
        self.workload = workload
        self.method = method
        self.workers = workers
        self.result = new_result(workload, method)
        names = labelled(variants)
        self.result.skipped = {label: why for label, name in names.items() if (why := why_not(workload, name))}
        if self.result.skipped and not skip_refused:
            raise RefusedError(next(iter(self.result.skipped.values())))
        self.waiting = [Measurement(name, label) for label, name in names.items() if label not in self.result.skipped]
        self.result.own_code = own_code(entry for variant in self.waiting for entry in own_optimizations(variant.name))
        self.active: list[RemoteSubject] = []
        self.shuffler = random.Random(method.seed)
        fitting = int(0.8 * psutil.virtual_memory().available / (2 * estimated_bytes(workload) + WORKER_BYTES))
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
            if variant.label == variant.name == "baseline":
                raise SacnbError(f"the baseline cannot run: {error}") from None
            variant.problem = str(error)

    def _preview(self, subject: RemoteSubject) -> None:
        """Time the variant alone for the live plot, and add it to the heat."""
        subject.update(subject.timed(Subject.preview, self.method.seconds))
        self.active.append(subject)

    def _list(self, variant: Measurement, message: str) -> None:
        """Add a variant to the result, once it has been set up."""
        if self.workers.reuse:
            variant.peak_memory_mb = None  # a reused worker's peak includes earlier variants
        self.result.variants.append(variant)
        self._report(message, 1, changed=True)

    def _start_baseline(self) -> None:
        """Set up and preview the baseline, and keep its pickled reference outputs."""
        self._report("Starting the baseline's worker")
        with self._failing_alone(Measurement("baseline", "baseline")):
            subject = self.workers.start_subject(self.workload, "baseline", self.method)
            subject.variant.equivalent = True
            self._preview(subject)
            self._list(subject.variant, "Recording what the baseline computes")
            self.reference = subject.call(Subject.reference)

    def _admit(self, variant: Measurement, worker: Worker) -> None:
        """Set up and check a variant, and add it to the heat if it passes or `time_failed` is set."""
        subject = RemoteSubject(worker, variant, self.method)
        with self._failing_alone(variant):
            self._report(f"Setting up {variant.label}")
            subject.prepare(self.workload)
            self._report(f"Checking {variant.label} against the baseline")
            subject.update(subject.call(Subject.admit, self.reference))
            if not variant.failed or self.method.time_failed:
                self._preview(subject)
        if subject not in self.active:
            self.workers.release(subject)
        outcome = "failed" if variant.failed else "is verified" if variant.exact else CHANGES_MATHS
        self._list(self.waiting.pop(0), f"{variant.label} {outcome}")

    def _race(self, share: float) -> None:
        """Time the active variants for one heat of shuffled rounds. `share` is the heat's units of progress."""
        meter = LoadMeter()
        baseline = self.result.variants[0]
        for number in range(1, self.method.rounds + 1):
            blocks = {}
            with meter.watching([subject.worker.process_id for subject in self.active]):
                for subject in self.shuffler.sample(self.active, len(self.active)):
                    with self._failing_alone(subject.variant):
                        blocks[subject] = subject.timed(Subject.time_block, self.method.seconds)
            key = self.result.rounds_made
            for subject, samples in blocks.items():
                variant = subject.variant
                variant.rounds[key] = samples
                variant.competing_cores = meter.competing_cores
                needed = max(variant.threads, baseline.threads)
                variant.disturbed = variant is not baseline and is_crowded(meter.competing_cores, needed)
            for subject in set(self.active) - blocks.keys():
                subject.worker.kill()
                self.active.remove(subject)
            self._report(f"Round {number} of {self.method.rounds}", share / self.method.rounds, changed=True)

    def _end_heat(self) -> None:
        """Check the heat's variants again, because some faults show only after many calls. Release their workers."""
        heat = self.active[1:]
        for subject in heat:
            if not subject.variant.failed:
                self._report(f"Checking {subject.variant.label} again")
                with self._failing_alone(subject.variant):
                    subject.update(subject.call(Subject.check, self.reference, "after its last round, "))
            self.active.remove(subject)
            self.workers.release(subject)
        self._report("The heat is done", changed=any(subject.variant.failed for subject in heat))

    def run(self) -> Result:
        """Measure all variants and return the result, which is partial after a stop.

        Variants that exceed `max_workers` or the free memory run in groups (heats), each interleaved with the baseline.
        """
        result = self.result
        try:
            self._start_baseline()
            while self.waiting or not result.rounds_made:
                heat = self.waiting[: self.heat_size]
                self._report("Starting workers")
                for variant, worker in zip(heat, self.workers.take(len(heat)), strict=True):
                    self._admit(variant, worker)
                self._race(share=len(heat) + (not result.rounds_made))
                self._end_heat()
            self.workers.release(self.active.pop())
        except (StoppedError, KeyboardInterrupt):
            result.stopped = True
        except SacnbError as error:
            if not result.rounds_made:
                raise
            result.stopped = True  # keep the rounds that there are
            result.notes.append(f"It ended because {error}")
        unchecked = [subject.variant for subject in self.active[1:]]
        if labels := [variant.label for variant in unchecked if variant.rounds and not variant.failed]:
            result.notes.append(f"The stop came before the second check of {', '.join(labels)}.")
        result.skipped |= {variant.label: "the run was stopped first" for variant in self.waiting}
        return result


def bench(
    workload: Workload | str,
    variants: Variants = ("fast",),
    *,
    monitor: Monitor | None = None,
    skip_refused: bool = False,
    reuse_workers: bool = False,
    **options: Any,
) -> Result:
    """Check each variant against the baseline, then time it.

    Args:
        workload: The network and settings to time, as from `load_workload`, or a preset's name.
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
    workload = as_workload(workload)
    with Workers(monitor, reuse_workers) as workers:
        return Comparison(workload, variants, method_from(options), workers, skip_refused).run()

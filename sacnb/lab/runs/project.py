"""Projection of a whole run's duration from a timing of its update."""

from dataclasses import replace
from typing import Any

from sacnb.core.files import PathLike
from sacnb.core.presets import as_workload
from sacnb.core.text import format_shapes, significant
from sacnb.core.workload import Workload
from sacnb.optimizations.settings import no_gpu

from ..readers.load import differences, load_workload
from ..readers.shapes import ModelShapes
from ..timing.advice import candidates
from ..timing.bench import Variants, bench
from ..timing.result import NO_PROJECTION, Result
from ..timing.run_figures import Advice, Part, RunProjection, label_of
from ..timing.timings import Measurement
from .diagnosis import answer_for, diagnosis_of
from .estimate import best_and_worst, parts_before
from .run import Run, read_run

UNNAMED = ("Custom", "default_settings")
STOCK_OVERHEAD = 2  # ML-Agents' update takes up to this many times as long as the baseline's


def default_variants() -> list[str]:
    """Return the variants to time on a run. With a GPU they answer "CPU or GPU?", for ML-Agents and for sacnb."""
    return ["fast"] if no_gpu() else ["fast", "device=cuda", "fast+device=cuda"]


def _device(variant: Measurement) -> str:
    return "cuda" if "device=cuda" in variant.parts else "cpu"


def _why_no_projection(result: Result, run: Run, workload: Workload) -> str | None:
    """Return why this timing cannot be projected onto the run, or None."""
    if run.why_no_speed:
        return run.why_no_speed
    problems = ""
    if behavior := run.behaviors.get(workload.name):
        shapes = run.shapes[workload.name]
        problems = differences(workload.settings(), behavior.all_settings() | shapes.known, shapes.has_only_total)
    elif (
        run.behavior_names and workload.name not in UNNAMED and workload.name.replace(" ", "") not in run.behavior_names
    ):
        problems = f"it is {workload.name}, and the run trained {' and '.join(run.behavior_names)}"
    if problems:
        return f"what was timed is a what-if, and not this run: {problems}"
    if run.fallbacks:
        return "this run fell back to ML-Agents' own update; time its config with --config"
    if run.times.used_plugin:
        return "this run used sacnb already; `sacnb compare` sets it beside another"
    if workload.trainer_type not in run.times.by_algorithm:
        return f"this run has no {workload.algorithm.title} updates"
    if result.method.mode != "update":
        return "it needs timings of the update"
    if result.stopped:
        return "the timing was stopped"
    return None if candidates(result) else "there is no verified variant to recommend"


def _guess(run: Run, workload: Workload) -> str:
    """Return a caveat if the workload's shapes are a guess, or ""."""
    shapes = run.shapes.get(workload.name, ModelShapes())
    if workload.episodes:
        return ""
    if shapes.observations is None:
        observations = format_shapes(workload.observations)
        return f"That rests on a guess of the observations ({observations}), which the run's files do not tell."
    return " ".join(shapes.guesses.values())


def _projection(result: Result, run: Run, workload: Workload) -> RunProjection:
    """Project the run with the variant whose update is the fastest, against the baseline on the run's device."""
    times = run.times
    variant = candidates(result)[0]
    is_on_gpu = run.device == "cuda" and "device=cuda" in result.possible_references
    stock = result.against("device=cuda" if is_on_gpu else "baseline")
    gain = None if result.disturbed else stock.ratio_so_far(variant)
    best, worst = best_and_worst(run, {workload.trainer_type: (gain * STOCK_OVERHEAD, gain)} if gain else {})
    basis = "The machine was busy, so the update shrinks by what sacnb usually gains, and not by what was measured."
    if gain:
        basis = f"The update was measured at {significant(gain)}x the baseline's speed, and ML-Agents is slower still."
    parts = [
        Part(label_of(name), seconds, max(0, best[name] + worst[name]) / 2)
        for name, seconds in parts_before(times).items()
    ]
    shortest, longest = sorted([sum(best.values()), sum(worst.values())])
    assumptions = [
        basis,
        "The other parts shrink by what sacnb usually gains, and Unity's steps take as long as they did.",
        "In sacnb's loop the trainer works while Unity does, which shortens the waiting too.",
    ]
    if run.was_resumed:
        assumptions.append(f"The run was resumed, so these times are for {run.timed_steps_text}.")
    if run.device != _device(variant):
        assumptions.append(f"{run.device_sentence}, and this variant computes on {_device(variant)}.")
    if times.threaded:
        assumptions.append("The run was threaded, so its parts overlapped, and they add up to more than it took.")
    return RunProjection(
        variant.label,
        times.total_seconds,
        (shortest + longest) / 2,
        (shortest, longest),
        parts,
        assumptions,
        result.disturbed,
        _guess(run, workload),
    )


def with_projection(result: Result, run: Run, workload: Workload) -> Result:
    """Add the run's diagnosis and projection to a timing of this workload."""
    run = replace(run, image_layout=workload.source.get("image_layout"))  # read its shapes as the workload's were read
    if reason := _why_no_projection(result, run, workload):
        result.notes.append(f"{NO_PROJECTION}: {reason}.")
    else:
        result.projection = _projection(result, run, workload)
    if run.times:
        diagnosis = diagnosis_of(run, is_timed=True)
        if run.device not in map(_device, result.variants):
            text = f"{run.device_sentence}. That device was not measured here."
            diagnosis.advice.append(Advice(0.0, "unmeasured device", text))
        result.diagnosis = replace(diagnosis, answer=answer_for(run, result.projection))
    return result


def project(
    run: PathLike, variants: Variants | None = None, *, workload: Workload | str = "", **options: Any
) -> Result:
    """Time variants on a run's network, and estimate what the whole run would take with the fastest.

    Args:
        run: A `results/<run-id>` folder. With a `workload`, its timers.json is enough.
        variants: As for `bench`. The default is `fast`, and with a GPU also the baseline and `fast` on the GPU.
        workload: What to time in place of the run's workload: a `Workload`, or a preset's name.
        options: Passed to `bench`.

    Returns:
        A `Result` with the run's `diagnosis` and a `projection`.

    Example:
        print(sacnb.project("results/my-run").projection)
    """
    workload = as_workload(workload) if workload else load_workload(run=run)
    found = read_run(run)
    return with_projection(bench(workload, variants or default_variants(), **options), found, workload)

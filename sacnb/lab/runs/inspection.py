"""Summaries of a config, a recording, a timers file or a run folder, for `sacnb inspect`."""

import json
import time
from dataclasses import asdict
from pathlib import Path

from sacnb.core import DEFAULTS, InputError, NamedValues, PathLike, duration, prefix_errors, significant, user_path
from sacnb.train.record import CHECKPOINT

from ..readers.config import Behavior, Config, read_config
from ..readers.demo import Recording, read_demo
from ..readers.events import IS_TRAINING
from ..readers.run_folder import LATEST_RUNS, run_names, runs_in
from .diagnosis import diagnosis_of
from .run import NO_TIMERS, Run, latest_log, read_run
from .timers import read_timers, timers_file, whole_number

Summary = NamedValues
MAIN_SETTINGS = ("batch_size", "learning_rate", "hidden_units", "num_layers", "max_steps")
RECENT_SUMMARIES = 10  # that give the pace
QUIET_SECONDS = 180  # TensorBoard may hold its summaries back for two minutes
RECORD_KEYS = ("sacnb", "loop", "loop_reason", "behaviors")
_SHAPE_KEYS = {"observations": "observation_shapes", "continuous": "continuous_size", "branches": "discrete_branches"}


def _shapes_summary(shapes: Summary) -> Summary:
    """Return the known shapes, with lists for tuples."""
    return json.loads(json.dumps({key: shapes[name] for name, key in _SHAPE_KEYS.items() if name in shapes}))


def _config_summary(path: PathLike, config: Config, behaviors: dict[str, Behavior]) -> Summary:
    """Return the behaviours' main settings and the config's warnings."""
    if not behaviors and config.default:
        behaviors = {"default_settings": config.default}
    notes = list(config.notes)
    shown = {}
    for name, behavior in behaviors.items():
        settings = DEFAULTS | behavior.settings
        shown[name] = {"trainer_type": behavior.trainer_type} | {key: settings[key] for key in MAIN_SETTINGS}
        notes += behavior.notes
        with prefix_errors(f"{path}: {name}"):
            if reason := behavior.why_untimeable():
                notes.append(f"sacnb cannot time {name} here: {reason}")
    return {"behaviors": shown, "warnings": notes}


def _recording_summary(recording: Recording) -> Summary:
    return {
        "behavior": recording.behavior,
        **_shapes_summary(recording.shapes),
        "records": recording.records,
        "reward_sum": round(recording.reward_sum, 4),
        "transitions": sum(len(episode["dones"]) for episode in recording.episodes),
        "warnings": recording.notes,
    }


def _timers_summary(run: Run) -> Summary:
    """Return the run's times, step counts and diagnosis, or {} if it has no timers."""
    if not run.times:
        return {}
    resumed = {"resumed": True, "timed_steps": run.steps} if run.was_resumed else {}
    return {**run.times.summary(), "steps": run.total_steps, **resumed, "diagnosis": asdict(diagnosis_of(run))}


def _progress(run: Run, behavior: str) -> Summary:
    """Return a behaviour's pace and the time left, if it has trained since the timers were written. Else {}."""
    log = latest_log(run.path, behavior)
    samples = log.statistics.get(IS_TRAINING, [])
    timed_until = whole_number(run.times.metadata.get("end_time_seconds"), 2**63 if run.times else 0)
    if not samples or not samples[-1].value or log.began <= timed_until + 1:  # the value is 0 under --inference
        return {}
    first = samples[-RECENT_SUMMARIES:][0]
    last = samples[-1]
    if last.step <= first.step or last.seconds <= first.seconds:
        return {"step": last.step, "sentence": f"{behavior} is at step {last.step:,}. Its pace needs a second summary."}
    pace = (last.step - first.step) / (last.seconds - first.seconds)
    goal = (DEFAULTS | run.behaviors.get(behavior, run.config.sections[-1]).settings)["max_steps"]
    left = max(0, goal - last.step) / pace
    silence = max(0, time.time() - log.began - last.seconds)
    sentence = (
        f"{behavior} reached step {last.step:,} of {goal:,}, lately at {significant(pace)} steps per second. "
        f"That was {duration(silence)} ago. "
    )
    if is_going := silence < QUIET_SECONDS + 2 * (last.step - samples[-2].step) / pace:
        sentence += f"It has about {duration(max(0, left - silence))} left."
    else:
        sentence += f"It seems to be paused or killed. With --resume, the rest would take about {duration(left)}."
    figures = {"step": last.step, "steps_per_second": round(pace, 1), "seconds_left": round(left), "is_going": is_going}
    return figures | {"sentence": sentence}


def _run_summary(folder: Path, image_layout: str | None) -> Summary:
    """Return a run's settings, shapes, times and checkpoints; raise if its timers are damaged."""
    run = read_run(folder)
    run.image_layout = image_layout
    if not run.times and run.why_no_times != NO_TIMERS:
        raise InputError(run.why_no_times)
    summary = _config_summary(folder, run.config, run.behaviors)
    for name, shapes in run.shapes.items():
        summary["behaviors"][name] |= _shapes_summary(shapes)
        summary["warnings"] += [f"{name}: {note}" for note in shapes.get("guesses", {}).values()]
    summary["warnings"] += run.notes if run.times else [*run.notes, NO_TIMERS]
    if progress := {name: found for name in summary["behaviors"] if (found := _progress(run, name))}:
        summary["progress"] = progress
    if run.record:
        summary["trained_with"] = {name: value for name, value in asdict(run.record).items() if name in RECORD_KEYS}
    checkpoints = sorted(file.parent.name for file in folder.glob(f"*/{CHECKPOINT}"))
    return summary | _timers_summary(run) | {"checkpoints": checkpoints}


def _listed(folder: Path) -> Summary:
    """Return a run's entry in a listing. Damaged timers give a note, so that the run is still listed."""
    if not timers_file(folder).exists():
        return {"note": NO_TIMERS}
    try:
        times = read_timers(folder)
    except InputError as error:
        return {"note": str(error)}
    resumed = {"note": "it was resumed, and this is only its last part"} if times.has_flag("--resume") else {}
    return {"total_seconds": round(times.total_seconds, 1)} | resumed


def _summary(file: Path, image_layout: str | None) -> Summary:
    """Summarize a path with the reader that fits its suffix or contents."""
    if file.is_dir():
        if len(runs := runs_in(file)) > 1:
            latest = {name: _listed(run) for name, run in list(run_names(runs).items())[:LATEST_RUNS]}
            older = len(runs) - LATEST_RUNS
            return {"runs": latest} | ({"older_runs": older} if older > 0 else {})
        if runs:
            return _run_summary(runs[0], image_layout)
        if (file / "timers.json").is_file():
            file /= "timers.json"
        elif not any(file.glob("*.demo")):
            raise InputError(f"{file}: the folder holds no run and no .demo file")
    if file.is_dir() or file.suffix.lower() == ".demo":
        return _recording_summary(read_demo(file, image_layout))
    if file.suffix.lower() == ".json":
        return _timers_summary(read_run(file))
    config = read_config(file)
    return _config_summary(file, config, config.behaviors)


def inspect_file(path: PathLike, image_layout: str | None = None) -> Summary:
    """Summarize an ML-Agents file or folder, as `sacnb inspect` does.

    Args:
        path: A trainer YAML, a `.demo` file or a folder of them, a timers.json, a run folder, or a folder of runs.
        image_layout: "chw" or "hwc", for images whose shape could be either.

    Returns:
        A dict of plain values, whose keys depend on the kind of file. It has "warnings" only if there are any.

    Example:
        print(sacnb.inspect_file("sac.yaml")["behaviors"])
    """
    summary = _summary(user_path(path), image_layout)
    return {key: value for key, value in summary.items() if value or key != "warnings"}

"""Summaries of a config, a recording, a timers file or a run folder, for `sacnb inspect`."""

import json
from dataclasses import asdict
from pathlib import Path

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_stored, user_path
from sacnb.unity.record import CHECKPOINT, RECORD_FILE, RunRecord

from ..readers.config import Behavior, Config, read_config
from ..readers.demo import Recording, read_demo
from ..readers.kinds import CHECKPOINT as A_CHECKPOINT, LOG, MODEL, kind_of
from ..readers.run_folder import LATEST_RUNS, run_names, runs_in
from .diagnosis import diagnosis_of
from .progress import current_progress, earlier_training
from .run import Run, read_run

MAIN_SETTINGS = ("batch_size", "learning_rate", "hidden_units", "num_layers", "max_steps")
RECORD_KEYS = ("sacnb", "loop", "loop_reason", "behaviors")
_SHAPE_KEYS = {"observations": "observation_shapes", "continuous": "continuous_size", "branches": "discrete_branches"}


def _shapes_summary(shapes: NamedValues) -> NamedValues:
    """Return the known shapes, with lists for tuples."""
    return json.loads(json.dumps({key: shapes[name] for name, key in _SHAPE_KEYS.items() if name in shapes}))


def _config_summary(path: PathLike, config: Config, behaviors: dict[str, Behavior]) -> NamedValues:
    """Return the behaviours' main settings and the config's warnings."""
    if not behaviors and config.default:
        behaviors = {"default_settings": config.default}
    notes = list(config.notes)
    shown = {}
    for name, behavior in behaviors.items():
        settings = behavior.settings
        shown[name] = {"trainer_type": behavior.trainer_type} | {key: settings[key] for key in MAIN_SETTINGS}
        notes += behavior.notes
        with prefix_errors(f"{path}: {name}"):
            if reason := behavior.why_untimeable():
                notes.append(f"sacnb cannot time {name} here: {reason}")
    return {"behaviors": shown, "warnings": notes}


def _recording_summary(recording: Recording) -> NamedValues:
    return {
        "behavior": recording.behavior,
        **_shapes_summary(recording.shapes),
        "records": recording.records,
        "reward_sum": round(recording.reward_sum, 4),
        "transitions": sum(len(episode["dones"]) for episode in recording.episodes),
        "warnings": recording.notes,
    }


def _timers_summary(run: Run) -> NamedValues:
    """Return the run's times, step counts and diagnosis, or {} if it has no timers."""
    if not run.times:
        return {}
    resumed = {"resumed": True, "timed_steps": run.steps or None} if run.was_resumed else {}
    return {**run.times.summary(), "steps": run.total_steps or None, **resumed, "diagnosis": asdict(diagnosis_of(run))}


def _run_summary(folder: Path, image_layout: str | None) -> NamedValues:
    """Return a run's settings, shapes, times and checkpoints; raise if its timers are damaged."""
    run = read_run(folder)
    run.image_layout = image_layout
    history = run.history
    if history.timers_problem:
        raise InputError(history.timers_problem)
    summary = _config_summary(folder, run.config, run.behaviors)
    for name, shapes in run.shapes.items():
        summary["behaviors"][name] |= _shapes_summary(shapes.known)
        summary["warnings"] += [f"{name}: {note}" for note in shapes.guesses.values()]
    summary["warnings"] += history.notes if run.times else [*history.notes, run.why_no_times]
    if not (run.times or history.latest.logs or any(folder.glob(f"*/{CHECKPOINT}")) or run.behaviors):
        summary["warnings"].append("Unity has not connected: mlagents-learn still waits for it, or was killed")
    if progress := current_progress(history):
        summary["progress"] = {name: asdict(each) for name, each in progress.items()}
    if not run.times and (earlier := earlier_training(history)):
        summary["earlier"] = earlier
    if run.record:
        summary["trained_with"] = {name: value for name, value in asdict(run.record).items() if name in RECORD_KEYS}
    checkpoints = sorted(
        file.parent.name for file in folder.glob(f"*/{CHECKPOINT}") if history.has_saved(file.parent.name)
    )
    return summary | _timers_summary(run) | {"checkpoints": checkpoints}


def _listed(folder: Path) -> NamedValues:
    """Return a run's entry in a listing. A damaged file gives a note, so that the run is still listed."""
    try:
        run = read_run(folder)
    except InputError as error:
        return {"note": str(error)}
    if not run.times:
        return {"note": run.why_no_times}
    note = "it was resumed, and this is only a part of it" if run.was_resumed else run.why_no_speed
    return {"total_seconds": round(run.times.total_seconds, 1)} | ({"note": note} if note else {})


def _summary(file: Path, image_layout: str | None) -> NamedValues:
    """Summarize a path with the reader that fits its suffix or contents."""
    if file.is_dir() or (file.is_file() and kind_of(file) in (MODEL, A_CHECKPOINT, LOG)):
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
    if file.name == Path(RECORD_FILE).name:
        return asdict(read_stored(file, RunRecord, "record", "started"))
    if file.suffix.lower() == ".json":
        return _timers_summary(read_run(file))
    config = read_config(file)
    return _config_summary(file, config, config.behaviors)


def inspect_file(path: PathLike, image_layout: str | None = None) -> NamedValues:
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

"""Loading a workload from a preset, a config, a recording or a run folder.

Where the sources contradict each other, the run's files win, and the user gets a warning.
"""

import math
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlagents_envs.base_env import BehaviorSpec

from sacnb.core.aliases import NamedValues
from sacnb.core.description import description_of, trained_by
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, user_path
from sacnb.core.presets import read_preset
from sacnb.core.text import format_shapes
from sacnb.core.workload import SETTINGS, UNFIT_CHECKPOINT, Workload, check_setting_names, network_settings
from sacnb.unity.keys import behavior_name
from sacnb.unity.observations import shapes_of
from sacnb.unity.record import CHECKPOINT

from ..jobs import warn
from .config import Config, read_config
from .demo import Recording, read_demo
from .history import Activity, History, read_history
from .kinds import CHECKPOINT as A_CHECKPOINT, require_kind
from .run_folder import CONFIG, run_folder, trained_in
from .shapes import SHAPES, ModelShapes, shapes_in_run

_SUBJECTS = {"observations": "observations are", "continuous": "continuous actions are", "branches": "branches are"}


class MissingShapesError(InputError):
    """The files are valid, but do not specify the observations or the actions."""


def _described(values: NamedValues, totals_only: bool) -> NamedValues:
    """Return values in a comparable, printable form. `totals_only` reduces the observations to their total size."""
    listed = ((shape,) if isinstance(shape, int) else shape for shape in values.get("observations", ()))
    observations = list(filter(math.prod, listed))
    return values | {
        "observations": sum(map(math.prod, observations)) if totals_only else format_shapes(observations),
        "continuous": values.get("continuous", 0),
        "branches": "+".join(map(str, values.get("branches", ()))) or "none",
        "goals": None,  # a run's files tell them only roughly, so they never count as a difference
        "reward_signals": " and ".join(
            f"{signal['name']} (gamma {signal['gamma']}, strength {signal['strength']})"
            for signal in values.get("reward_signals", ())
        ),
    }


def differences(given: NamedValues, of_run: NamedValues, totals_only: bool = False) -> str:
    """Name each given setting or shape that differs from the run's, or return "".

    If the algorithms differ, that is the only difference named. `totals_only` compares the observations' total size.
    """
    ours = _described(given, totals_only)
    runs = _described(of_run, totals_only)
    phrases = {
        name: f"its {_SUBJECTS.get(name, f'{name} is')} {ours[name]} and the run's {runs[name]}"
        for name in ours
        if name in of_run and ours[name] != runs[name]
    }
    return phrases.get("trainer_type") or "; ".join(phrases.values())


def _shapes_among(values: NamedValues) -> NamedValues:
    return {name: values[name] for name in SHAPES if name in values}


def _missing(values: NamedValues) -> list[str]:
    """Return a phrase for the observations and one for the actions, if `values` lacks them."""
    missing = []
    if "observations" not in values:
        missing.append("the observations (such as --observations 3x64x84,8)")
    if not (values.get("continuous") or values.get("branches")):
        missing.append("the actions (--continuous N, --branches 3,2)")
    return missing


def _read_behavior(
    config: PathLike, parsed: Config, wanted: str | None, recorded: str | None, folder: Path | None, notes: list[str]
) -> NamedValues:
    """Return the name and settings of the behaviour that was requested, recorded, or trained in the run."""
    if not wanted and folder and recorded not in parsed.behaviors:
        trained = trained_in(folder, parsed.behaviors)
        usable = [name for name in trained if trained_by(trained[name].trainer_type)] or list(trained)
        wanted = usable[0] if usable else None
        if usable[1:]:
            notes.append(f"This is {wanted}. The run also has {', '.join(usable[1:])}: choose with --behavior.")
    with prefix_errors(config):
        name, chosen = parsed.choose(wanted, recorded)
    notes += [f"{config}: {note}" for note in parsed.notes + chosen.notes]
    if recorded not in (None, name) and not folder:
        notes.append(f"The settings are those of {name!r}, but the recording is of {recorded!r}.")
    return {"name": name} | chosen.settings


def _checkpoint_in(folder: Path, values: NamedValues, settings: NamedValues, notes: list[str]) -> Path | None:
    """Return the run's checkpoint, or None if there is none or `settings` change the network."""
    saved = folder / values["name"] / CHECKPOINT
    shaping = network_settings(description_of(values["trainer_type"]))
    if not saved.exists():
        return None
    if any(values[name] != settings[name] for name in shaping & settings.keys()):
        notes.append(UNFIT_CHECKPOINT)
        return None
    return saved


def _config_for(folder: Path, history: History, given: PathLike | None, notes: list[str]) -> tuple[PathLike, Config]:
    """Return the run's settings, else the given config, each with its path. Note a config that contradicts the run."""
    of_run = history.config
    if not of_run.sections:
        if given:
            return given, read_config(given)
        lacking = f"it has no {CONFIG} yet"
        if history.latest.activity is Activity.NEVER_CONNECTED:
            lacking = "Unity never connected in this run, and its files name no behaviour"
        raise InputError(f"{folder}: {lacking}: give the run's trainer config too (--config)")
    if given and user_path(given) not in (folder, folder / CONFIG):
        in_run = of_run.behaviors
        in_given = read_config(given).behaviors
        if not (shared := [name for name in in_given if name in in_run]):
            problem = f"it is for {', '.join(in_given) or 'no behaviour by name'}, and the run has {', '.join(in_run)}"
        else:
            problem = differences(in_given[shared[0]].all_settings(), in_run[shared[0]].all_settings())
        if problem:
            notes.append(f"{given} contradicts the run, so it is left out: {problem}.")
    return folder / CONFIG if history.training.timers else folder, of_run


def _recording_fits(recording: Recording, behavior: str, shapes: ModelShapes, notes: list[str]) -> bool:
    """Return whether the recording matches the known shapes of the run's behaviour. Add a note on a mismatch."""
    problem = differences(recording.shapes, shapes.known, shapes.has_only_total)
    if not problem and shapes.observations is None and recording.behavior != behavior:
        problem = f"it is of {recording.behavior}, and the run's behaviour is {behavior}"
    if problem:
        notes.append(f"The recording contradicts the run, so it is left out: {problem}.")
    elif recording.behavior != behavior:
        notes.append(f"The run's behaviour is {behavior!r}, but the recording is of {recording.behavior!r}.")
    return not problem


def _shapes_of_run(
    folder: Path,
    history: History,
    name: str,
    preset: NamedValues,
    found: ModelShapes,
    settings: NamedValues,
    notes: list[str],
) -> NamedValues:
    """Return the shapes `found` in the run, which replace the preset's. Raise if `settings` do not complete them."""
    if preset and found.observations:
        if problem := differences(preset, found.known, found.has_only_total):
            notes.append(f"The preset contradicts the run, so it is left out: {problem}.")
        preset = {}
    notes += [note for shape, note in found.guesses.items() if shape not in settings]
    shapes = preset | found.known
    if missing := _missing(shapes | settings):
        lacking = f"no model or checkpoint of {name} there tells {' or '.join(missing)}"
        if history.latest.activity is Activity.NEVER_CONNECTED:
            lacking = f"Unity never connected in this run, so {lacking}"
        raise MissingShapesError(" ".join([f"{folder}: {lacking}. Give them, or add a recording (--demo).", *notes]))
    return shapes


def _with_origin(workload: Workload, files: NamedValues, settings: NamedValues, notes: list[str]) -> Workload:
    """Issue the notes as warnings. Return the workload with its notes and the arguments that would reload it."""
    for note in notes:
        warn(note, 4)
    if intrinsic := [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]:
        notes.append(
            f"The value heads of {' and '.join(intrinsic)} are timed. "
            "Computing those rewards and training their modules lie outside the timed update."
        )
    plain = workload.settings()
    source = {name: os.fspath(value) for name, value in files.items() if value}
    return replace(workload, source=source | {name: plain[name] for name in settings}, notes=tuple(notes))


def load_workload(
    preset: str | None = None,
    *,
    config: PathLike | None = None,
    demo: PathLike | None = None,
    run: PathLike | None = None,
    spec: BehaviorSpec | None = None,
    behavior: str | None = None,
    checkpoint: PathLike | None = None,
    image_layout: str | None = None,
    **settings: Any,
) -> Workload:
    """Build a workload from a preset or from your files.

    Settings come from `config`, else the preset. Shapes come from `demo` or `spec`, else the preset.

    Args:
        preset: The name of a Unity example; see `preset_names`.
        config: A trainer YAML.
        demo: A `.demo` recording, or a folder of them. It gives the shapes and the training data.
        run: A `results/<run-id>` folder, which gives the config, the shapes and the checkpoint. Its files win over a
            config, a recording or a preset that contradicts them.
        spec: A `BehaviorSpec` from `mlagents_envs`.
        behavior: The behaviour to use, if there are several.
        checkpoint: A checkpoint.pt with the starting weights.
        image_layout: "chw" or "hwc", for images whose shape could be either.
        settings: Any field of `Workload`. These win over the preset and the config. `trainer_type="ppo"` takes the
            preset's PPO settings, or without a preset ML-Agents' defaults for PPO.

    Returns:
        A `Workload`.

    Example:
        sacnb.load_workload("Walker", batch_size=256)
        sacnb.load_workload(config="sac.yaml", demo="Expert.demo")
    """
    settings = (shapes_of(spec) if spec is not None else {}) | settings
    if settings.get("trainer_type") == Workload.trainer_type and not (config or run):
        del settings["trainer_type"]  # keep the default out of `Workload.source`
    algorithm = description_of(settings.get("trainer_type", Workload.trainer_type))
    values: NamedValues = {"name": behavior_name(behavior or "Custom")}
    if preset:
        values = read_preset(preset, algorithm.name)
    shapes = _shapes_among(values)
    recording = read_demo(demo, image_layout) if demo else None
    notes, recorded = (recording.notes, recording.behavior) if recording else ([], None)
    folder = run_folder(run) if run else None
    if folder:
        history = read_history(folder)
        config, parsed = _config_for(folder, history, config, notes)
        values = _read_behavior(config, parsed, behavior, recorded, folder, notes)
    elif config:
        values = _read_behavior(config, read_config(config), behavior, recorded, None, notes)
    if checkpoint:
        with prefix_errors(checkpoint):
            require_kind(checkpoint, A_CHECKPOINT)
    algorithm = description_of((values | settings).get("trainer_type", algorithm.name))
    check_setting_names(settings, algorithm)
    if folder:
        if not checkpoint and history.has_saved(values["name"]):
            checkpoint = _checkpoint_in(folder, values, settings, notes)
        found = shapes_in_run(folder, history, values["name"], notes, image_layout)
        if recording and not _recording_fits(recording, values["name"], found, notes):
            recording = demo = None
        if not recording and _missing(settings):
            shapes = _shapes_of_run(folder, history, values["name"], shapes, found, settings, notes)
    if recording:
        if not recording.episodes:
            raise InputError(f"{demo}: the recording has no transition: no step with an action has a step after it")
        shapes = recording.shapes
        if not (config or behavior):
            values["name"] = recorded
    elif "observations" not in shapes | settings:
        raise MissingShapesError(
            f"{f'{config}: a config holds no shapes' if config else 'no workload was given'}: name a preset, add a "
            "demo, or give the observations and actions (such as --observations 8 --continuous 2)"
        )
    with prefix_errors(file) if (file := config or demo) else nullcontext():
        # With another trainer_type, the config's settings of its own algorithm do not apply.
        fitting = {name: value for name, value in values.items() if name in SETTINGS or name in algorithm.settings}
        workload = Workload(**fitting | shapes | settings)
    if recording:
        if differences(workload.settings(), shapes):
            raise InputError(f"{demo}: its observations or actions differ from the ones given")
        workload = replace(workload, episodes=recording.episodes)
    files = {
        "preset": preset,
        "config": config,
        "demo": demo,
        "run": folder,
        "behavior": behavior,
        "checkpoint": checkpoint,
        "image_layout": image_layout,
    }
    return _with_origin(workload, files, settings, notes)

"""Loading a workload from a preset, a config, a recording or a run folder.

Where the sources contradict each other, the run's files win, and the user gets a warning.
"""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlagents_envs.base_env import BehaviorSpec

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, user_path
from sacnb.core.workload import (
    DEFAULTS,
    UNFIT_CHECKPOINT,
    Workload,
    check_setting_names,
    default_settings,
    description_of,
    format_shapes,
    network_settings,
    read_preset,
    trained_by,
)
from sacnb.train.keys import behavior_name
from sacnb.train.observations import shapes_of
from sacnb.train.record import CHECKPOINT

from ..jobs import warn
from .config import Config, read_config
from .demo import Recording, read_demo
from .models import ModelShapes, guess_notes, shapes_in_run
from .run_folder import CONFIG, config_of, never_connected, run_folder, was_trained


def _setting_text(value: Any) -> str:
    """Format a setting for a message. The only list among the settings is the reward signals."""
    if isinstance(value, list):
        return " and ".join(
            f"{signal['name']} (gamma {signal['gamma']}, strength {signal['strength']})" for signal in value
        )
    return str(value)


def differences(given: Mapping[str, Any], of_run: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each setting whose given value differs from the run's."""
    return [
        f"its {name} is {_setting_text(given[name])} and the run's {_setting_text(value)}"
        for name, value in of_run.items()
        if name in given and given[name] != value
    ]


def _described(shapes: Mapping[str, Any], totals_only: bool) -> dict[str, Any]:
    """Return shapes in a comparable, printable form. `totals_only` reduces the observations to their total size."""
    listed = ((shape,) if isinstance(shape, int) else tuple(shape) for shape in shapes.get("observations", ()))
    observations = [shape for shape in listed if math.prod(shape)]
    return {
        "observations": sum(map(math.prod, observations)) if totals_only else format_shapes(observations),
        "continuous": shapes.get("continuous", 0),
        "branches": "+".join(map(str, shapes.get("branches", ()))) or "none",
    }


def shape_differences(given: Mapping[str, Any], of_run: ModelShapes) -> list[str]:
    """Return a phrase for each shape that differs from the run's. Shapes that the run's files lack are skipped."""
    totals_only = "observations" in of_run.get("guesses", ())
    given_shapes = _described(given, totals_only)
    run_shapes = _described(of_run, totals_only)
    nouns = {"observations": "observations", "continuous": "continuous actions", "branches": "branches"}
    return [
        f"its {noun} are {given_shapes[name]} and the run's {run_shapes[name]}"
        for name, noun in nouns.items()
        if name in of_run and given_shapes[name] != run_shapes[name]
    ]


SHAPES = ("observations", "continuous", "branches", "goals")


class MissingShapesError(InputError):
    """The files are valid, but do not specify the observations or the actions."""


def _missing(values: dict[str, Any]) -> list[str]:
    """Return a phrase for the observations and one for the actions, if `values` lacks them."""
    missing = [] if "observations" in values else ["the observations (such as --observations 3x64x84,8)"]
    has_actions = values.get("continuous") or values.get("branches")
    return missing if has_actions else [*missing, "the actions (--continuous N, --branches 3,2)"]


def _trained_behavior(config: Config, run: Path, notes: list[str]) -> str | None:
    """Return the name of the run's first trained behaviour, preferring those whose algorithm sacnb has."""
    trained = [name for name in config.behaviors if was_trained(run, name)] or list(config.behaviors)
    usable = [name for name in trained if trained_by(config.behaviors[name].trainer_type)] or trained
    if usable[1:]:
        notes.append(f"This is {usable[0]}. The run also has {', '.join(usable[1:])}: choose with --behavior.")
    return usable[0] if usable else None


def _read_behavior(
    config: PathLike, wanted: str | None, recorded: str | None, folder: Path | None, notes: list[str]
) -> dict[str, Any]:
    """Return the name and settings of the behaviour that was requested, recorded, or trained in the run."""
    parsed = read_config(config)
    if not wanted and folder and recorded not in parsed.behaviors:
        wanted = _trained_behavior(parsed, folder, notes)
    with prefix_errors(config):
        name, chosen = parsed.choose(wanted, recorded)
    notes += [f"{config}: {note}" for note in parsed.notes + chosen.notes]
    if recorded not in (None, name) and not folder:
        notes.append(f"The settings are those of {name!r}, but the recording is of {recorded!r}.")
    return {"name": name} | chosen.settings


def _checkpoint_in(folder: Path, values: dict[str, Any], settings: dict[str, Any], notes: list[str]) -> Path | None:
    """Return the run's checkpoint, or None if there is none or `settings` change the network."""
    saved = folder / values["name"] / CHECKPOINT
    run_settings = DEFAULTS | values
    if not saved.exists():
        return None
    if any(run_settings.get(name) != settings[name] for name in network_settings() & settings.keys()):
        notes.append(UNFIT_CHECKPOINT)
        return None
    return saved


def _config_for(folder: Path, given: PathLike | None, notes: list[str]) -> PathLike:
    """Return the run's config, else the given one. Add a note if the given one contradicts the run's."""
    if not (run_config := config_of(folder)):
        if not given:
            raise InputError(f"{folder}: it has no {CONFIG} yet: give the run's trainer config too (--config)")
        return given
    if given and user_path(given) != run_config:
        in_run = read_config(run_config).behaviors
        in_given = read_config(given).behaviors
        if not (shared := [name for name in in_given if name in in_run]):
            problem = f"it is for {', '.join(in_given) or 'no behaviour by name'}, and the run has {', '.join(in_run)}"
        else:
            problem = "; ".join(differences(in_given[shared[0]].all_settings(), in_run[shared[0]].all_settings()))
        if problem:
            notes.append(f"{given} contradicts the run, so it is left out: {problem}.")
    return run_config


def _recording_fits(recording: Recording, behavior: str, shapes: ModelShapes, notes: list[str]) -> bool:
    """Return whether the recording matches the known shapes of the run's behaviour. Add a note on a mismatch."""
    problem = "; ".join(shape_differences(recording.shapes(), shapes))
    if not problem and "observations" not in shapes and recording.behavior != behavior:
        problem = f"it is of {recording.behavior}, and the run's behaviour is {behavior}"
    if problem:
        notes.append(f"The recording contradicts the run, so it is left out: {problem}.")
    elif recording.behavior != behavior:
        notes.append(f"The run's behaviour is {behavior!r}, but the recording is of {recording.behavior!r}.")
    return not problem


def _with_shapes_of_run(values: dict[str, Any], shapes: ModelShapes, notes: list[str]) -> dict[str, Any]:
    """Return `values` with the run's shapes, which replace a preset's."""
    if "observations" in shapes:
        if "observations" in values and (problems := shape_differences(values, shapes)):
            notes.append(f"The preset contradicts the run, so it is left out: {'; '.join(problems)}.")
        values = {name: value for name, value in values.items() if name not in SHAPES}
    return values | {name: shapes[name] for name in SHAPES if name in shapes}


def _require_shapes(folder: Path, values: dict[str, Any], notes: list[str]) -> None:
    """Raise `MissingShapesError` if `values` lacks the observations or the actions."""
    if missing := _missing(values):
        lacking = f"no model or checkpoint of {values['name']} there tells {' or '.join(missing)}"
        if never_connected(folder):
            lacking = f"Unity never connected in this run, so {lacking}"
        raise MissingShapesError(" ".join([f"{folder}: {lacking}. Give them, or add a recording (--demo).", *notes]))


def _with_recording(workload: Workload, recording: Recording, demo: PathLike | None) -> Workload:
    """Return the workload with the recording's episodes; raise if their shapes differ."""
    if any(getattr(workload, name) != value for name, value in recording.shapes().items() if name != "goals"):
        raise InputError(f"{demo}: its observations or actions differ from the ones given")
    return replace(workload, episodes=recording.episodes)


def _with_origin(workload: Workload, files: dict[str, Any], settings: Iterable[str], notes: list[str]) -> Workload:
    """Issue the notes as warnings. Return the workload with its notes and the arguments that would reload it."""
    for note in notes:
        warn(note)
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
    values = default_settings(algorithm)
    values |= read_preset(preset, algorithm.name) if preset else {"name": behavior_name(behavior or "Custom")}
    recording = read_demo(demo, image_layout) if demo else None
    notes, recorded = (list(recording.notes), recording.behavior) if recording else ([], None)
    folder = run_folder(run) if run else None
    if folder:
        config = _config_for(folder, config, notes)
    if config:
        shapes = {name: values[name] for name in SHAPES if name in values}
        values = shapes | _read_behavior(config, behavior, recorded, folder, notes)
    check_setting_names(settings, (DEFAULTS | values | settings)["trainer_type"])
    if folder:
        checkpoint = checkpoint or _checkpoint_in(folder, values, settings, notes)
        shapes = shapes_in_run(folder, values["name"], notes, image_layout)
        if recording and not _recording_fits(recording, values["name"], shapes, notes):
            recording = demo = None
        if not recording and _missing(settings):
            values = _with_shapes_of_run(values, shapes, notes)
            notes += [note for name, note in guess_notes(shapes).items() if name not in settings]
            _require_shapes(folder, values | settings, notes)
    if recording:
        if not recording.episodes:
            raise InputError(f"{demo}: the recording has no transition: no step with an action has a step after it")
        values |= recording.shapes()
        if not (config or behavior):
            values["name"] = recording.behavior
    elif "observations" not in values | settings:
        raise MissingShapesError(
            f"{f'{config}: a config holds no shapes' if config else 'no workload was given'}: name a preset, add a "
            "demo, or give the observations and actions (such as --observations 8 --continuous 2)"
        )
    with prefix_errors(config or demo or "") if config or demo else nullcontext():
        workload = Workload.of(**values | settings)
    if recording:
        workload = _with_recording(workload, recording, demo)
    files = {"preset": preset, "config": config, "demo": demo, "run": folder, "behavior": behavior}
    return _with_origin(workload, files | {"checkpoint": checkpoint, "image_layout": image_layout}, settings, notes)

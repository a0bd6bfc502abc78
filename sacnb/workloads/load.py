"""From a preset or a user's files to a workload."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlagents_envs.base_env import BehaviorSpec, ObservationType

from sacnb.errors import InputError, SacnbWarning
from sacnb.files import PathLike, blaming, shipped
from sacnb.text import suggestion
from sacnb.workloads.config import ALGORITHM_OF, Config, behavior_name, read_config
from sacnb.workloads.demo import read_demo
from sacnb.workloads.models import shapes_in_run
from sacnb.workloads.run_folder import CHECKPOINT, CONFIG, config_of, run_folder, was_trained
from sacnb.workloads.safe_yaml import read_yaml
from sacnb.workloads.workload import NETWORK_SETTINGS, PPO_DEFAULTS, UNFIT_CHECKPOINT, Workload, check_names

SHAPES = ("observations", "continuous", "branches", "goals")


def preset_names() -> list[str]:
    return sorted(file.stem for file in (shipped("data") / "presets").glob("*.yaml"))


def _read_preset(name: str, trainer_type: object) -> dict[str, Any]:
    names = preset_names()
    for known in names:
        if known.lower() == str(name).lower():
            preset = read_yaml(shipped("data") / "presets" / f"{known}.yaml")
            return {"name": known, **preset["shapes"], **preset["ppo" if trainer_type == "ppo" else "sac"]}
    hint = " (give a file as config or demo)" if Path(name).suffix else suggestion(name, names)
    raise InputError(f"there is no preset {str(name)!r}{hint}; the presets are {', '.join(names)}")


def shapes_of(spec: BehaviorSpec) -> dict[str, Any]:
    sensors = spec.observation_specs
    return {
        "observations": [list(map(int, sensor.shape)) for sensor in sensors],
        "continuous": int(spec.action_spec.continuous_size),
        "branches": list(map(int, spec.action_spec.discrete_branches)),
        "goals": [i for i, sensor in enumerate(sensors) if sensor.observation_type == ObservationType.GOAL_SIGNAL],
    }


class MissingShapesError(InputError):
    """The files are fine, but do not tell the observations or the actions."""


def _missing(values: dict[str, Any]) -> list[str]:
    missing = [] if "observations" in values else ["the observations (such as --observations 3x64x84,8)"]
    has_actions = values.get("continuous") or values.get("branches")
    return missing if has_actions else [*missing, "the actions (--continuous N, --branches 3,2)"]


def _trained_behavior(config: Config, run: Path, notes: list[str]) -> str | None:
    """The first that the run trained with SAC or PPO."""
    trained = [name for name in config.behaviors if was_trained(run, name)] or list(config.behaviors)
    usable = [name for name in trained if config.behaviors[name].trainer_type in ALGORITHM_OF] or trained
    if usable[1:]:
        notes.append(f"This is {usable[0]}. The run also has {', '.join(usable[1:])}: choose with --behavior.")
    return usable[0] if usable else None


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
    """Settings come from `config`, else the preset; shapes from `demo` or `spec`, else the preset.

    Any field of `Workload` can be given as a keyword and wins over both. `checkpoint` holds the starting weights.
    `trainer_type="ppo"` takes a preset's PPO settings, or without a preset ML-Agents' defaults for PPO.
    `run` is a `results/<run-id>` folder, which gives the config, the shapes and the checkpoint unless they are given.
    """
    settings = (shapes_of(spec) if spec is not None else {}) | settings
    trainer_type = settings.get("trainer_type")
    if trainer_type == "sac" and not (config or run):
        del settings["trainer_type"]  # it is the default, and stays out of the source
    values = _read_preset(preset, trainer_type) if preset else {"name": behavior_name(behavior or "Custom")}
    values = (PPO_DEFAULTS if trainer_type == "ppo" else {}) | values
    recording = read_demo(demo, image_layout) if demo else None
    notes, recorded = (list(recording.notes), recording.behavior) if recording else ([], None)
    folder = run_folder(run) if run else None
    if folder and not (config := config or config_of(folder)):
        raise InputError(f"{run}: it has no {CONFIG} yet: give the run's trainer config too (--config)")
    if config:
        parsed = read_config(config)
        wanted = behavior or (
            _trained_behavior(parsed, folder, notes) if folder and recorded not in parsed.behaviors else None
        )
        with blaming(config):
            name, chosen = parsed.choose(wanted, recorded)
        values = {key: values[key] for key in SHAPES if key in values} | {"name": name} | chosen.settings
        notes += [f"{config}: {note}" for note in parsed.notes + chosen.notes]
        if recorded not in (None, name):
            notes.append(f"The settings are those of {name!r}, but the recording is of {recorded!r}.")
    check_names(settings, trainer_type or values.get("trainer_type", "sac"))
    if folder and not checkpoint and (saved := folder / values["name"] / CHECKPOINT).exists():
        if any(
            values.get(name, getattr(Workload, name)) != settings[name] for name in NETWORK_SETTINGS & settings.keys()
        ):
            notes.append(UNFIT_CHECKPOINT)
        else:
            checkpoint = saved
    if recording:
        if not recording.episodes:
            raise InputError(f"{demo}: the recording has no transition: no step with an action has a step after it")
        values |= recording.shapes() | ({} if config or behavior else {"name": recording.behavior})
    elif folder and _missing(values | settings):
        values = shapes_in_run(folder, values["name"], notes, image_layout) | values
        if missing := _missing(values | settings):
            lacking = f"{run}: no model or checkpoint of {values['name']} there tells {' or '.join(missing)}"
            raise MissingShapesError("; ".join([f"{lacking}. Give them, or add a recording (--demo)", *notes]))
    elif "observations" not in values | settings:
        raise MissingShapesError(
            f"{f'{config}: a config holds no shapes' if config else 'no workload was given'}: name a preset, add a "
            "demo, or give the observations and actions (such as --observations 8 --continuous 2)"
        )
    with blaming(config or demo or "") if config or demo else nullcontext():
        workload = Workload(**values | settings)
    if recording:
        if any(getattr(workload, name) != value for name, value in recording.shapes().items() if name != "goals"):
            raise InputError(f"{demo}: its observations or actions differ from the ones given")
        workload = replace(workload, episodes=recording.episodes)
    for note in notes:
        warnings.warn(note, SacnbWarning, stacklevel=2)
    if intrinsic := [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]:
        notes.append(
            f"The value heads of {' and '.join(intrinsic)} are timed. "
            "Computing those rewards and training their modules lie outside the timed update."
        )
    given = {"preset": preset, "config": config, "demo": demo, "run": folder, "behavior": behavior}
    given |= {"checkpoint": checkpoint, "image_layout": image_layout}
    source = {name: os.fspath(value) for name, value in given.items() if value}
    plain = workload.settings() | {"trainer_type": workload.trainer_type, "value_clip": workload.value_clip}
    return replace(workload, source=source | {name: plain[name] for name in settings}, notes=tuple(notes))

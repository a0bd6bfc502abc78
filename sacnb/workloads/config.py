"""Trainer configs, read with ML-Agents' own defaults and merging rules."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, user_path
from sacnb.text import suggestion
from sacnb.workloads.description import DESCRIPTIONS, Description, plugin_trainers, trained_by
from sacnb.workloads.events import logged_settings
from sacnb.workloads.safe_yaml import read_yaml
from sacnb.workloads.setting import LARGEST
from sacnb.workloads.workload import DEFAULTS, REWARD_SIGNALS, RewardSignal, Workload, default_settings

OLDEST_MLAGENTS = (1, 1)  # for the plugin
KNOWN_MLAGENTS = (1, 1)  # for its loop
UPGRADE_ADVICE = "To train with sacnb, upgrade mlagents to 1.1.0, and com.unity.ml-agents in Unity to 3.0 or later."
PLUGIN_KEYS = ("optimizations", "imports", "loop", "host")  # among the hyperparameters
OWN_LOOPS = ("fast", "in_order")
LOOPS = (*OWN_LOOPS, "stock")  # where behaviours disagree, the last one is taken
SIZE_SETTINGS = ("batch_size", "hidden_units", "num_layers", "memory_size", "sequence_length")
MLAGENTS_DEFAULT_TRAINER = "ppo"
_OTHER_FILES = {
    ".pt": "a checkpoint (give it as --checkpoint, or give its run's folder)",
    ".onnx": "an exported model (give its run's folder)",
    ".nn": "an exported model (give its run's folder)",
    ".demo": "a recording (give it as --demo)",
    ".zip": "a zip archive (unpack it and give the folder, or upload it in notebook 02)",
    ".hdf5": "a saved replay buffer",
}


def _ignored(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


# A key maps to its type, to its own section, or to None where it is valid but has no bearing on the update.
_COMMON = {"batch_size": int, "buffer_size": int, "learning_rate": float, "learning_rate_schedule": str}
_NETWORK = {
    **dict.fromkeys(["normalize", "deterministic"], bool),
    **dict.fromkeys(["hidden_units", "num_layers"], int),
    **dict.fromkeys(["vis_encode_type", "goal_conditioning_type"], str),
    "memory": {"sequence_length": int, "memory_size": int},
}
_SIGNAL = {
    "gamma": float,
    "strength": float,
    **_ignored("network_settings learning_rate encoding_size use_actions use_vail demo_path"),
}
_BEHAVIOR = {
    "trainer_type": str,
    "max_steps": int,
    "network_settings": _NETWORK,
    "reward_signals": dict.fromkeys(REWARD_SIGNALS, _SIGNAL),
    **_ignored("checkpoint_interval init_path keep_checkpoints even_checkpoints time_horizon summary_freq"),
    **_ignored("threaded self_play behavioral_cloning framework"),
}
_TOP = _ignored(
    "behaviors default_settings env_settings engine_settings environment_parameters checkpoint_settings "
    "torch_settings debug"
)


def algorithm_for(trainer_type: object) -> Description:
    """A trainer that sacnb lacks, such as POCA, has its keys read like those of ML-Agents' default."""
    return trained_by(trainer_type) or DESCRIPTIONS[MLAGENTS_DEFAULT_TRAINER]


def _schema_of(algorithm: Description) -> dict[str, Any]:
    def own(section: str) -> dict[str, type]:
        return {name: setting.kind for name, setting in algorithm.settings.items() if setting.section == section}

    unread = dict.fromkeys([*algorithm.unread_hyperparameters, *PLUGIN_KEYS])
    return {"hyperparameters": _COMMON | own("hyperparameters") | unread, **_BEHAVIOR, **own("behavior")}


def behavior_name(name: str) -> str:
    """'Striker?team=0' is the behaviour 'Striker'."""
    return name.partition("?team=")[0]


def listed_names(value: Any, key: str) -> list[str]:
    """One of the plugin's hyperparameters that takes a name or a list of them."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"{key} must be a name or a list of names, not {'empty' if value is None else repr(value)[:60]}"
        )
    return list(names)


def files_to_import(imports: Any, config: PathLike | None) -> list[Path]:
    """A relative path starts from the working folder, as ML-Agents' demo_path does, or else from the config's."""
    files = []
    for path in map(user_path, listed_names(imports, "imports")):
        beside = user_path(config).parent / path if config else path
        files.append(beside if beside.exists() and not path.exists() else path)
    return files


def typed_value(value: Any, kind: type, place: str, notes: list[str] | None = None) -> Any:
    """Convert a value as ML-Agents does, with a note where the outcome may surprise."""
    if kind is str and isinstance(value, str):
        return value
    try:
        number = math.nan if kind is str else bool(value) if kind is bool else float(value)  # YAML reads 3e-4 as text
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        wanted = {int: "a whole number", float: "a number such as 0.0003 or 3e-4", str: "a name"}
        raise InputError(f"{place} must be {wanted[kind]}, not {'empty' if value is None else repr(value)[:60]}")
    typed = kind(max(-LARGEST, min(number, LARGEST)))
    if notes is not None and (isinstance(value, bool) != (kind is bool) or typed != number):
        notes.append(f"{place} is {repr(value)[:60]}, which counts as {typed}")
    return typed


def as_trained(settings: dict[str, Any], algorithm: Description) -> dict[str, Any]:
    """Return the settings with the values that ML-Agents really trains with: `num_layers: 0` gives one layer."""
    lowest = {"num_layers": 1, "max_steps": 0, "buffer_size": 0, **algorithm.lowest_values}
    return settings | {
        name: type(value)(min(max(value, lowest.get(name, -LARGEST)), LARGEST))
        for name, value in settings.items()
        if type(value) in (int, float)
    }


def _mapping(value: Any, place: str) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{place} must be a section of 'key: value' lines, not {repr(value)[:60]}")
    return value or {}


def plugin_keys_in(section: Any) -> dict[str, Any]:
    """Return sacnb's own hyperparameters in a behaviour's section."""
    hyperparameters = _mapping(_mapping(section, "a behaviour").get("hyperparameters"), "hyperparameters")
    return {name: value for name, value in hyperparameters.items() if name in PLUGIN_KEYS}


def sections_for_plugin(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the sections of a config that one of sacnb's trainers gets, `default_settings` among them."""
    defaults = _mapping(document.get("default_settings"), "default_settings")
    behaviors = _mapping(document.get("behaviors"), "behaviors")
    sections = [defaults, *(_mapping(section, str(name)) for name, section in behaviors.items())]
    return [each for each in sections if (defaults | each).get("trainer_type") in plugin_trainers().values()]


def ignored_plugin_keys(document: dict[str, Any]) -> list[str]:
    """Return a note for each section whose keys for sacnb reach none of sacnb's trainers."""
    served = sections_for_plugin(document)
    sections = dict(document.get("behaviors") or {})
    if not served:
        sections["default_settings"] = document.get("default_settings")
    return [
        f"mlagents-learn ignores {' and '.join(keys)} in {name}, "
        f"unless its trainer_type is {' or '.join(plugin_trainers().values())}"
        for name, section in sections.items()
        if (keys := plugin_keys_in(section)) and section not in served
    ]


def _section_holding(key: Any, schema: dict[str, Any], place: str) -> str:
    if key in schema:
        return place
    inner = (_section_holding(key, part, name) for name, part in schema.items() if isinstance(part, dict))
    return next(filter(None, inner), "")


def _home_of(key: Any) -> str:
    homes = (_section_holding(key, _schema_of(algorithm), "a behaviour") for algorithm in DESCRIPTIONS.values())
    return next(filter(None, homes), "")


def _read_section(section: Any, schema: dict[str, Any], place: str, notes: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _mapping(section, place).items():
        if key not in schema:
            home = _home_of(key)
            hint = f" (it belongs under {home}: check the indentation)" if home else suggestion(key, schema)
            if home and place.endswith(f".{home}"):
                hint = " (it is the other algorithm's: check trainer_type)"
            notes.append(f"the unknown key {key!r} in {place} is ignored{hint}")
        elif key == "memory" and value is None:
            values[key] = None
        elif isinstance(schema[key], dict):
            values[key] = _read_section(value, schema[key], f"{place}.{key}", notes)
        elif schema[key] is not None:
            values[key] = typed_value(value, schema[key], f"{place}.{key}", notes)
    return values


def _merged(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in override.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged


@dataclass(frozen=True)
class Behavior:
    trainer_type: str
    settings: dict[str, Any]  # arguments of Workload
    notes: tuple[str, ...]
    section: dict[str, Any]  # as it was written, after merging

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return self.section.get("hyperparameters") or {}

    @property
    def optimizations(self) -> list[str]:
        return listed_names(self.hyperparameters.get("optimizations", "fast"), "optimizations")

    def imports(self, config: PathLike) -> list[Path]:
        """The files of its own optimizations. `config` is the file that it came from."""
        return files_to_import(self.hyperparameters.get("imports", []), config)

    def all_settings(self) -> dict[str, Any]:
        """With the defaults. It raises what a workload with these settings would, whatever its shapes."""
        workload = Workload.of(name="", observations=((1,),), continuous=1, **self.settings)
        left_out = ("name", "observations", "continuous", "branches", "goals", "replay_size")
        settings = {name: value for name, value in workload.settings().items() if name not in left_out}
        return {"trainer_type": workload.trainer_type} | settings

    def why_untimeable(self) -> str | None:
        """Return why sacnb cannot build these sizes, though ML-Agents may. It raises what ML-Agents refuses too."""
        try:
            self.all_settings()
        except InputError as error:
            sizes = {name: min(self.settings[name], 64) or 1 for name in SIZE_SETTINGS if name in self.settings}
            replace(self, settings=self.settings | sizes).all_settings()
            return str(error)
        return None

    def summary(self) -> dict[str, Any]:
        shown = ("batch_size", "learning_rate", "hidden_units", "num_layers", "max_steps")
        values = {name: self.settings.get(name, DEFAULTS[name]) for name in shown}
        return {"trainer_type": self.trainer_type, **values}


def _read_behavior(section: dict[str, Any], place: str) -> Behavior:
    notes: list[str] = []
    trainer = typed_value(section.get("trainer_type", MLAGENTS_DEFAULT_TRAINER), str, f"{place}.trainer_type")
    if "trainer_type" not in section:
        notes.append(f"{place} has no trainer_type, so ML-Agents takes {trainer}")
    elif not trained_by(trainer) and trainer != "poca":
        known = [*DESCRIPTIONS, *plugin_trainers().values(), "poca"]
        notes.append(f"{place} has the unknown trainer_type {trainer!r}{suggestion(trainer, known)}")
    algorithm = algorithm_for(trainer)
    values = _read_section(section, _schema_of(algorithm), place, notes)
    network = values.get("network_settings", {})
    if network.pop("deterministic", False):
        notes.append(f"{place} sets deterministic: the plugin then acts without noise, but the kit samples its actions")
    if (memory := network.pop("memory", None)) is not None:
        network |= {"memory_size": 128} | memory
        if network["memory_size"] <= 0:
            raise InputError(f"{place}: memory_size must be above 0; leave `memory` out for no LSTM")
    settings = default_settings(algorithm) | algorithm.completed(values.get("hyperparameters", {})) | network
    settings |= {name: values[name] for name in ("max_steps", *algorithm.settings) if name in values}
    if "reward_signals" in values:
        settings["reward_signals"] = tuple(RewardSignal(name, **own) for name, own in values["reward_signals"].items())
    return Behavior(trainer, as_trained(settings, algorithm), tuple(notes), section)


@dataclass(frozen=True)
class Config:
    behaviors: dict[str, Behavior]
    default: Behavior | None
    notes: tuple[str, ...]
    document: dict[str, Any]

    @property
    def sections(self) -> list[Behavior]:
        """The behaviours, and the default settings."""
        return [each for each in (*self.behaviors.values(), self.default) if each]

    def option(self, section: str, name: str) -> Any:
        """Such as env_settings' num_envs. None if it is not there."""
        return self.document[section].get(name) if isinstance(self.document.get(section), dict) else None

    def choose(self, wanted: str | None, recorded: str | None = None) -> tuple[str, Behavior]:
        """The behaviour asked for, else the recording's, else the only one. sacnb must have its algorithm."""
        names = list(self.behaviors)
        if wanted:
            name = behavior_name(wanted)
        elif recorded in names or not names or (recorded and self.default and len(names) > 1):
            name = recorded or "default_settings"
        elif len(names) == 1:
            name = names[0]
        else:
            raise InputError(f"it has several behaviours: choose one of {', '.join(names)} (--behavior NAME)")
        behavior = self.behaviors.get(name, self.default)
        if behavior is None:
            raise InputError(f"it has no behaviour {name!r}{suggestion(name, names)}; it has {', '.join(names)}")
        if not trained_by(behavior.trainer_type):
            kind = "a POCA config" if behavior.trainer_type == "poca" else f"for trainer {behavior.trainer_type!r}"
            warnings = "".join(f"; {note}" for note in self.notes + behavior.notes)
            raise InputError(f"{name} is {kind}, and sacnb needs trainer_type: {' or '.join(DESCRIPTIONS)}{warnings}")
        if name not in names and names:
            note = f"{name!r} is not among its behaviours ({', '.join(names)}), so default_settings apply"
            behavior = replace(behavior, notes=(*behavior.notes, note))
        return name, behavior


NO_CONFIG = Config({}, None, (), {})


def _inheriting(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """ML-Agents settles the defaults' schedules before a behaviour can change the learning rate's."""
    algorithm = algorithm_for(defaults.get("trainer_type"))
    if defaults and algorithm_for(own.get("trainer_type", defaults.get("trainer_type"))) is algorithm:
        given = _mapping(defaults.get("hyperparameters"), "default_settings.hyperparameters")
        defaults = defaults | {"hyperparameters": algorithm.completed(given)}
    return _merged(defaults, own)


def _explain_missing_behaviors(document: dict[Any, Any]) -> str:
    sections = [value for value in document.values() if isinstance(value, dict)]
    if any(section.keys() & {"trainer", "batch_size", "hidden_units"} for section in sections):
        return (
            "this is the old config format without `behaviors:` (before ML-Agents release 3); "
            "convert it with `python -m mlagents.trainers.upgrade_config OLD NEW`"
        )
    near = [key for key in document if key != "behaviors" and suggestion(key, ["behaviors"])]
    hint = f" (is {near[0]!r} meant to be 'behaviors'?)" if near else ""
    return f"not a trainer config: it has nothing under `behaviors:`{hint}"


def _document(path: PathLike, notes: list[str]) -> Any:
    if user_path(path).is_dir() and (logged := logged_settings(user_path(path))):
        return {"behaviors": logged}
    return read_yaml(path, notes)


def read_config(path: PathLike) -> Config:
    """From a YAML file, or from the folder of a run that has not written one."""
    with blaming(path):
        if kind := _OTHER_FILES.get(Path(path).suffix.lower()):
            raise InputError(f"this is {kind}, not a trainer config")
        notes: list[str] = []
        document = _document(path, notes)
        if not isinstance(document, dict):
            raise InputError("not a trainer config: it has no `behaviors:` section")
        sections = _mapping(document.get("behaviors"), "behaviors")
        defaults = _mapping(document.get("default_settings"), "default_settings")
        if not sections and not defaults:
            raise InputError(_explain_missing_behaviors(document))
        _read_section(document, _TOP, "the top level", notes)
        if defaults:  # ML-Agents completes the defaults first, so their extrinsic signal survives a merge
            defaults = {"reward_signals": {"extrinsic": {}}} | defaults
        behaviors = {
            behavior_name(str(name)): _read_behavior(_inheriting(defaults, _mapping(own, str(name))), str(name))
            for name, own in sections.items()
        }
        default = _read_behavior(defaults, "default_settings") if defaults else None
        return Config(behaviors, default, (*notes, *ignored_plugin_keys(document)), document)

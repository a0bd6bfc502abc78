"""Reader for trainer configs, with ML-Agents' defaults and merging rules.

The YAML is limited in size, nesting depth and alias expansion.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from sacnb.core.description import DESCRIPTIONS, Description, plugin_trainers, trained_by
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_limited
from sacnb.core.footprint import require_memory
from sacnb.core.settings import LARGEST
from sacnb.core.text import suggestion
from sacnb.core.workload import REWARD_SIGNALS, WITHOUT_DEFAULTS, RewardSignal, Workload, default_settings
from sacnb.unity.keys import (
    PLUGIN_KEYS,
    Section,
    as_section,
    as_trained,
    behavior_name,
    files_to_import,
    ignored_plugin_keys,
    listed_names,
)

from .kinds import CONFIG, require_kind

MAX_YAML_MEGABYTES = 1
MAX_DEPTH = 50
MAX_VALUES = 200_000
SIZE_SETTINGS = ("batch_size", "hidden_units", "num_layers", "memory_size", "sequence_length")
MLAGENTS_DEFAULT_TRAINER = "ppo"
_OLD_FORMAT_KEYS = {"trainer", "batch_size", "hidden_units"}


def _check_expansion(content: bytes) -> None:
    """Raise if the YAML is recursive, too deep, or too large with its aliases expanded. No document is built."""
    total = 0
    anchors: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"the alias *{event.anchor} refers to a section that contains it")
            total += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchors[anchor] = total - start
        else:
            total += 1
        if len(opened) > MAX_DEPTH:
            raise InputError(f"the YAML is nested more than {MAX_DEPTH} levels deep")
        if total > MAX_VALUES:
            raise InputError(f"the YAML expands to more than {MAX_VALUES:,} values")


class _Loader(yaml.SafeLoader):
    """A YAML loader that adds a note for each repeated key. As in ML-Agents, the last value wins."""

    notes: list[str]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    self.notes.append(
                        f"{key.value!r} is given again at line {key.start_mark.line + 1}, which hides the first"
                    )
                seen.add(key.value)
        return node


def read_yaml(path: PathLike, notes: list[str]) -> Any:
    """Parse a YAML file within the limits; raise `InputError` if it is invalid. Warnings are added to `notes`."""
    content = read_limited(path, MAX_YAML_MEGABYTES)
    try:
        _check_expansion(content)
        loader = _Loader(content)
        loader.notes = notes
        return loader.get_single_data()
    except InputError:
        raise
    except yaml.reader.ReaderError as error:
        raise InputError(f"not YAML text in UTF-8 or UTF-16 ({error.reason}, at byte {error.position})") from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if not hint and "\u00a0".encode() in content:
            hint = "; the file has no-break spaces, as text copied from a web page may: retype them"
        raise InputError(f"not valid YAML{place}: {error.problem}{hint}") from None
    except (ValueError, TypeError, AttributeError, KeyError, IndexError) as error:  # such as the date 2024-13-45
        raise InputError(f"not valid YAML: a value cannot be read ({error})") from None


# A key maps to its type, to its own section, or to None where it is valid but has no bearing on the update.
_COMMON = {"batch_size": int, "buffer_size": int, "learning_rate": float, "learning_rate_schedule": str}
_NETWORK = {
    "normalize": bool,
    "deterministic": bool,
    "hidden_units": int,
    "num_layers": int,
    "vis_encode_type": str,
    "goal_conditioning_type": str,
    "memory": {"sequence_length": int, "memory_size": int},
}
_SIGNAL = {
    "gamma": float,
    "strength": float,
    **dict.fromkeys(["network_settings", "learning_rate", "encoding_size", "use_actions", "use_vail", "demo_path"]),
}
_BEHAVIOR = {
    "trainer_type": str,
    "max_steps": int,
    "network_settings": _NETWORK,
    "reward_signals": dict.fromkeys(REWARD_SIGNALS, _SIGNAL),
    **dict.fromkeys(["checkpoint_interval", "init_path", "keep_checkpoints", "even_checkpoints", "time_horizon"]),
    **dict.fromkeys(["summary_freq", "threaded", "self_play", "behavioral_cloning", "framework"]),
}
_TOP = dict.fromkeys(
    [
        "behaviors",
        "default_settings",
        "env_settings",
        "engine_settings",
        "environment_parameters",
        "checkpoint_settings",
        "torch_settings",
        "debug",
    ]
)


def algorithm_for(trainer_type: object) -> Description:
    """Return the trainer type's algorithm. Trainers that sacnb lacks, such as POCA, get ML-Agents' default, PPO."""
    return trained_by(trainer_type) or DESCRIPTIONS[MLAGENTS_DEFAULT_TRAINER]


def _schema_of(algorithm: Description) -> Section:
    """Return the schema of a behaviour's section for this algorithm."""
    hyperparameters = _COMMON | dict.fromkeys([*algorithm.unread_hyperparameters, *PLUGIN_KEYS])
    schema: Section = {"hyperparameters": hyperparameters} | _BEHAVIOR
    for name, setting in algorithm.settings.items():
        if setting.section:
            section = schema if setting.section == "behavior" else hyperparameters
            section[name] = setting.kind
    return schema


def typed_value(value: Any, kind: type, place: str, notes: list[str] | None = None) -> Any:
    """Convert a value to `kind` as ML-Agents does. Add a note if the conversion changes the value."""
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


def _home_of(key: Any) -> str:
    """Return the name of the outermost section where `key` belongs in any algorithm's schema, or ""."""
    queue = [("a behaviour", _schema_of(algorithm)) for algorithm in DESCRIPTIONS.values()]
    for place, schema in queue:
        if key in schema:
            return place
        queue += [(name, inner) for name, inner in schema.items() if isinstance(inner, dict)]
    return ""


def _read_section(section: Any, schema: Section, place: str, notes: list[str]) -> Section:
    """Return a section's values, converted by the schema. Add a note for each unknown key."""
    values: Section = {}
    for key, value in as_section(section, place).items():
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


def _merged(base: Any, override: Any) -> Any:
    """Merge two nested dicts recursively. `override` wins."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merged(base.get(key), value) for key, value in override.items()}


@dataclass(frozen=True)
class Behavior:
    """One behaviour's section of a trainer config, merged with `default_settings`."""

    trainer_type: str
    settings: Section  # arguments of Workload, with the defaults filled in
    notes: list[str]
    section: Section  # the raw YAML, after merging

    @property
    def hyperparameters(self) -> Section:
        return self.section.get("hyperparameters") or {}

    @property
    def optimizations(self) -> list[str]:
        return listed_names(self.hyperparameters.get("optimizations", "fast"), "optimizations")

    def imports(self, config: PathLike) -> list[Path]:
        """Return the files of custom optimizations under `imports`. `config` is the path of the config file."""
        return files_to_import(self.hyperparameters.get("imports", []), config)

    def _workload(self) -> Workload:
        return Workload(name="", observations=((1,),), continuous=1, **self.settings)

    def all_settings(self) -> Section:
        """Return the settings as a workload gives them, without shapes. Raise if `Workload` rejects them."""
        return {name: value for name, value in self._workload().settings().items() if name not in WITHOUT_DEFAULTS}

    def why_untimeable(self) -> str | None:
        """Return why sacnb cannot build these sizes, which ML-Agents may accept, or None.

        Raise for settings that are invalid at any size, which ML-Agents rejects too.
        """
        try:
            require_memory(self._workload())
        except InputError as error:
            sizes = {name: min(self.settings[name], 64) for name in SIZE_SETTINGS}
            sizes |= {name: 1 for name, size in sizes.items() if size == 0 and name != "memory_size"}
            replace(self, settings=self.settings | sizes).all_settings()
            return str(error)
        return None


def _read_behavior(section: Section, place: str) -> Behavior:
    """Parse a behaviour's merged section. `place` names the section in messages."""
    notes = []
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
        settings["reward_signals"] = tuple(
            RewardSignal(name, **options) for name, options in values["reward_signals"].items()
        )
    return Behavior(trainer, as_trained(settings, algorithm), notes, section)


@dataclass(frozen=True)
class Config:
    """A parsed trainer config. `default` is its `default_settings`, and `document` is the raw YAML."""

    behaviors: dict[str, Behavior]
    default: Behavior | None
    notes: list[str]
    document: Section

    @property
    def sections(self) -> list[Behavior]:
        """All behaviours, followed by the default settings if there are any."""
        return list(filter(None, [*self.behaviors.values(), self.default]))

    def option(self, section: str, name: str) -> Any:
        """Return an option of a top-level section, such as ("env_settings", "num_envs"), or None."""
        return self.document[section].get(name) if isinstance(self.document.get(section), dict) else None

    def choose(self, wanted: str | None, recorded: str | None = None) -> tuple[str, Behavior]:
        """Return (name, behaviour) for the wanted behaviour, else the recorded one, else the only one.

        An unlisted name gets `default_settings`. Raise if the choice is ambiguous or sacnb lacks the algorithm.
        """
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
            behavior = replace(behavior, notes=[*behavior.notes, note])
        return name, behavior


NO_CONFIG = Config({}, None, [], {})


def _inheriting(defaults: Section, section: Section) -> Section:
    """Merge a behaviour's section over `default_settings`.

    As in ML-Agents, the defaults' schedules are resolved first, so a behaviour's learning rate schedule does not change
    the other schedules.
    """
    algorithm = algorithm_for(defaults.get("trainer_type"))
    if defaults and algorithm_for((defaults | section).get("trainer_type")) is algorithm:
        given = as_section(defaults.get("hyperparameters"), "default_settings.hyperparameters")
        defaults = defaults | {"hyperparameters": algorithm.completed(given)}
    return _merged(defaults, section)


def _explain_missing_behaviors(document: Section) -> str:
    """Return the error message for a YAML file that has no behaviours."""
    if any(isinstance(value, dict) and value.keys() & _OLD_FORMAT_KEYS for value in document.values()):
        return (
            "this is the old config format without `behaviors:` (before ML-Agents release 3); "
            "convert it with `python -m mlagents.trainers.upgrade_config OLD NEW`"
        )
    near = [key for key in document if key != "behaviors" and suggestion(key, ["behaviors"])]
    hint = f" (is {near[0]!r} meant to be 'behaviors'?)" if near else ""
    return f"not a trainer config: it has nothing under `behaviors:`{hint}"


def config_from(document: Any, may_be_empty: bool = False) -> Config:
    """Read a trainer config from its parsed YAML."""
    if not isinstance(document, dict):
        raise InputError("not a trainer config: it has no `behaviors:` section")
    sections = as_section(document.get("behaviors"), "behaviors")
    defaults = as_section(document.get("default_settings"), "default_settings")
    if not (sections or defaults or (may_be_empty and "behaviors" in document)):
        raise InputError(_explain_missing_behaviors(document))
    notes: list[str] = []
    _read_section(document, _TOP, "the top level", notes)
    if defaults:  # ML-Agents completes the defaults first, so their extrinsic signal survives a merge
        defaults = {"reward_signals": {"extrinsic": {}}} | defaults
    behaviors = {
        behavior_name(str(name)): _read_behavior(_inheriting(defaults, as_section(section, str(name))), str(name))
        for name, section in sections.items()
    }
    default = _read_behavior(defaults, "default_settings") if defaults else None
    return Config(behaviors, default, [*notes, *ignored_plugin_keys(document)], document)


def read_config(path: PathLike, may_be_empty: bool = False) -> Config:
    """Read a trainer config. `may_be_empty` is for the file that ML-Agents writes after a launch without a config."""
    with prefix_errors(path):
        require_kind(path, CONFIG)
        notes: list[str] = []
        config = config_from(read_yaml(path, notes), may_be_empty)
        return replace(config, notes=notes + config.notes)

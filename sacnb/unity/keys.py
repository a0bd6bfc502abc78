"""Read the plugin's keys in an ML-Agents config, without importing `mlagents`."""

from pathlib import Path
from typing import Any

from sacnb.core.aliases import NamedValues
from sacnb.core.description import Description, plugin_trainers
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, user_path
from sacnb.core.settings import LARGEST

Section = NamedValues  # a part of a config
OLDEST_MLAGENTS = (1, 1)  # the oldest version that the plugin supports
UPGRADE_ADVICE = "To train with sacnb, upgrade mlagents to 1.1.0, and com.unity.ml-agents in Unity to 3.0 or later."
PLUGIN_KEYS = ("optimizations", "imports", "loop", "host")  # among the hyperparameters
OWN_LOOPS = ("fast", "in_order")
LOOPS = (*OWN_LOOPS, "stock")  # if behaviours disagree, the loop listed later wins


def behavior_name(name: str) -> str:
    """Strip the team from a behaviour id: 'Striker?team=0' gives 'Striker'."""
    return name.partition("?team=")[0]


def listed_names(value: Any, key: str) -> list[str]:
    """Return a hyperparameter that is a name or a list of names as a list; raise for any other value."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"{key} must be a name or a list of names, not {'empty' if value is None else repr(value)[:60]}"
        )
    return list(names)


def files_to_import(imports: Any, config: PathLike | None) -> list[Path]:
    """Resolve the paths in the `imports` hyperparameter.

    A relative path starts from the working folder, like ML-Agents' `demo_path`, or else from the config's folder.
    """
    files = []
    for path in map(user_path, listed_names(imports, "imports")):
        beside = user_path(config).parent / path if config else path
        files.append(beside if beside.exists() and not path.exists() else path)
    return files


def as_trained(settings: Section, algorithm: Description) -> Section:
    """Return the settings with the values that ML-Agents really trains with: `num_layers: 0` gives one layer."""
    lowest = {"num_layers": 1, "max_steps": 0, "buffer_size": 0, **algorithm.lowest_values}
    return settings | {
        name: type(value)(min(max(value, lowest.get(name, -LARGEST)), LARGEST))
        for name, value in settings.items()
        if type(value) in (int, float)
    }


def as_section(value: Any, place: str) -> Section:
    """Return a config section as a dict, empty for None; raise for any other value."""
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{place} must be a section of 'key: value' lines, not {repr(value)[:60]}")
    return value or {}


def plugin_keys_in(section: Any) -> Section:
    """Return sacnb's hyperparameters in a behaviour's section."""
    hyperparameters = as_section(as_section(section, "a behaviour").get("hyperparameters"), "hyperparameters")
    return {name: value for name, value in hyperparameters.items() if name in PLUGIN_KEYS}


def sections_for_plugin(document: Section) -> list[Section]:
    """Return the config sections whose `trainer_type` is one of sacnb's, including `default_settings`."""
    defaults = as_section(document.get("default_settings"), "default_settings")
    behaviors = as_section(document.get("behaviors"), "behaviors")
    sections = [defaults, *(as_section(section, str(name)) for name, section in behaviors.items())]
    return [entry for entry in sections if (defaults | entry).get("trainer_type") in plugin_trainers().values()]


def ignored_plugin_keys(document: Section) -> list[str]:
    """Return a warning for each section that has sacnb's keys but does not use one of sacnb's trainers."""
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

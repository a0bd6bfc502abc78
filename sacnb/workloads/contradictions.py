"""How settings and shapes differ from a run's own."""

import math
from collections.abc import Mapping
from typing import Any

from sacnb.workloads.models import Shapes
from sacnb.workloads.workload import format_shapes


def _shown(value: Any) -> str:
    """Reward signals are the only list among the settings."""
    if isinstance(value, list):
        return " and ".join(f"{each['name']} (gamma {each['gamma']}, strength {each['strength']})" for each in value)
    return str(value)


def differences(given: Mapping[str, Any], of_run: Mapping[str, Any]) -> list[str]:
    return [
        f"its {name} is {_shown(given[name])} and the run's {_shown(value)}"
        for name, value in of_run.items()
        if name in given and given[name] != value
    ]


def _described(shapes: Mapping[str, Any], totals_only: bool) -> dict[str, Any]:
    listed = ((shape,) if isinstance(shape, int) else tuple(shape) for shape in shapes.get("observations", ()))
    observations = [shape for shape in listed if math.prod(shape)]
    return {
        "observations": sum(map(math.prod, observations)) if totals_only else format_shapes(observations),
        "continuous": shapes.get("continuous", 0),
        "branches": "+".join(map(str, shapes.get("branches", ()))) or "none",
    }


def shape_differences(given: Mapping[str, Any], of_run: Shapes) -> list[str]:
    """Only in what the run's files tell."""
    totals_only = "observations" in of_run.get("guesses", ())
    ours, theirs = _described(given, totals_only), _described(of_run, totals_only)
    nouns = {"observations": "observations", "continuous": "continuous actions", "branches": "branches"}
    return [
        f"its {noun} are {ours[name]} and the run's {theirs[name]}"
        for name, noun in nouns.items()
        if name in of_run and ours[name] != theirs[name]
    ]

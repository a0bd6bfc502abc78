"""Bring the JSON that earlier releases stored up to date, as it is loaded. No other module knows an older form.

A figure that nothing reads any more moves to the result's `retired`, so that saving it again loses nothing.
"""

from sacnb.core.aliases import NamedValues
from sacnb.core.text import duration

RETIRED_OF_A_PART = ("calls", "baseline_ms", "variant_ms")


def _with_trainer_type(workload: NamedValues) -> NamedValues:
    """Release 0.1 had only SAC, and did not name it."""
    return workload | {"trainer_type": workload.get("trainer_type", "sac")}


def migrate_result(result: NamedValues) -> NamedValues:
    """Update a stored result in place, and return it."""
    result["workload"] = _with_trainer_type(result["workload"])
    if " with " not in result["description"]:  # until 0.3, it named every algorithm but SAC
        result["description"] = result["description"].replace(": observations", " with SAC: observations", 1)
    retired = {}
    for index, variant in enumerate(result["variants"]):
        if probes := variant.pop("probes", None):
            retired[f"variants/{index}/probes"] = probes
    for index, part in enumerate((result.get("projection") or {}).get("parts", ())):
        for name in RETIRED_OF_A_PART:
            if figure := part.pop(name, None):
                retired[f"projection/parts/{index}/{name}"] = figure
    result["retired"] = result.get("retired", {}) | retired
    diagnosis = result.get("diagnosis")
    if diagnosis and not diagnosis.get("answer"):  # 0.2 stored none
        diagnosis["answer"] = [f"{diagnosis['run']} took {duration(diagnosis['total_seconds'])}."]
    return result


def migrate_sweep(sweep: NamedValues) -> NamedValues:
    """Update a stored sweep in place, and return it."""
    identity = sweep["identity"]
    identity["workload"] = _with_trainer_type(identity["workload"])
    identity["versions"].pop("sacnb", None)  # each point has its own
    for name in ("config", "run"):  # 0.1 identified these by path, although the workload's settings cover them
        identity["source"].pop(name, None)
    for _, result in sweep["points"]:
        migrate_result(result)
    return sweep


def migrate_training(training: NamedValues | list) -> NamedValues:
    """Return a stored training. Until 0.5, notebook 07 kept a bare list of its runs."""
    return {"format_version": 1, "runs": training} if isinstance(training, list) else training

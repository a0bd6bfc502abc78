"""Verified timings of optimizations to Unity ML-Agents' SAC update.

Names load on first use, so that reading a file needs no torch and training needs no notebook libraries.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": "SacnbError InputError RefusedError SacnbWarning",
    "files": "example_folder",
    "workloads.workload": "Workload RewardSignal",
    "workloads.load": "load_workload preset_names",
    "learner": "SAC",
    "core.batch": "Batch",
    "core.plan": "Plan",
    "optimizations.base": "optimization",
    "optimizations.variants": "build why_not",
    "core.threads": "run_on_threads",
    "workloads.inspection": "inspect_file",
    "workloads.timers": "read_timers",
    "measure.equivalence": "verify",
    "measure.monitor": "Monitor",
    "measure.timings": "Method",
    "measure.results": "Result load_result",
    "measure.runner": "bench",
    "measure.tuning": "tune",
    "measure.sweeps": "sweep ablate load_sweep",
    "measure.profiling": "profile read_prof",
    "training.ball": "BallBalance",
    "training.loop": "train",
    "training.unity": "UnityLink",
    "view.training_plots": "plot_training",
    "view.plots": "plot_overview plot_samples plot_speedups plot_phases plot_timeline plot_warmup",
    "view.study_plots": "plot_sweep plot_heatmap plot_profile plot_run",
    "view.pages": "report",
    "view.export": "export",
    "view.panels.workload_controls": "WorkloadControls",
    "view.panels.controls": "OptimizationControls",
    "view.panels.playground": "Playground ProjectPanel",
    "view.panels.experiments": "Experiment SweepPanel AblationPanel TunePanel",
    "view.panels.inspectors": "ProfilePanel ProfViewer GraphPanel",
    "view.panels.training": "TrainingPanel",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'sacnb' has no attribute {name!r}")
    return getattr(import_module(f"sacnb.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__

from .core.batch import Batch as Batch
from .core.plan import Plan as Plan
from .core.threads import run_on_threads as run_on_threads
from .errors import (
    InputError as InputError,
    RefusedError as RefusedError,
    SacnbError as SacnbError,
    SacnbWarning as SacnbWarning,
)
from .files import example_folder as example_folder
from .learner import SAC as SAC, Learner as Learner
from .measure.equivalence import verify as verify
from .measure.monitor import Monitor as Monitor
from .measure.profiling import profile as profile, read_prof as read_prof
from .measure.results import Result as Result, load_result as load_result
from .measure.runner import bench as bench
from .measure.sweeps import ablate as ablate, load_sweep as load_sweep, sweep as sweep
from .measure.timings import Method as Method
from .measure.tuning import tune as tune
from .optimizations.base import optimization as optimization
from .optimizations.variants import build as build, why_not as why_not
from .runs.comparison import compare_runs as compare_runs
from .runs.diagnosis import diagnose as diagnose
from .runs.forecast import project as project
from .runs.inspection import inspect_file as inspect_file
from .runs.timers import read_timers as read_timers
from .training.ball import BallBalance as BallBalance
from .training.ball_player import BallPlayer as BallPlayer
from .training.loop import train as train
from .training.unity import UnityLink as UnityLink
from .trials.outcome import Trial as Trial, load_trial as load_trial
from .trials.runner import trial as trial
from .view.comparison_plots import plot_comparison as plot_comparison
from .view.export import export as export
from .view.pages import report as report
from .view.panels.controls import OptimizationControls as OptimizationControls
from .view.panels.experiments import (
    AblationPanel as AblationPanel,
    Experiment as Experiment,
    SweepPanel as SweepPanel,
    TunePanel as TunePanel,
)
from .view.panels.inspectors import GraphPanel as GraphPanel, ProfilePanel as ProfilePanel, ProfViewer as ProfViewer
from .view.panels.loop import LoopPanel as LoopPanel
from .view.panels.playground import Playground as Playground
from .view.panels.project import ProjectPanel as ProjectPanel
from .view.panels.training import TrainingPanel as TrainingPanel
from .view.panels.two_runs import ComparePanel as ComparePanel
from .view.panels.workload_controls import WorkloadControls as WorkloadControls
from .view.plots import (
    plot_overview as plot_overview,
    plot_phases as plot_phases,
    plot_samples as plot_samples,
    plot_speedups as plot_speedups,
    plot_timeline as plot_timeline,
    plot_warmup as plot_warmup,
)
from .view.run_plots import plot_run as plot_run
from .view.study_plots import (
    plot_heatmap as plot_heatmap,
    plot_profile as plot_profile,
    plot_sweep as plot_sweep,
)
from .view.training_plots import plot_training as plot_training
from .view.trial_plots import plot_lanes as plot_lanes, plot_trial as plot_trial
from .workloads.description import Description as Description, register_algorithm as register_algorithm
from .workloads.load import load_workload as load_workload, preset_names as preset_names
from .workloads.workload import RewardSignal as RewardSignal, Workload as Workload

__version__: str

from .core.batch import Batch as Batch
from .core.description import Description as Description, register_algorithm as register_algorithm
from .core.errors import (
    InputError as InputError,
    RefusedError as RefusedError,
    SacnbError as SacnbError,
    SacnbWarning as SacnbWarning,
)
from .core.files import example_folder as example_folder
from .core.learner import Learner as Learner
from .core.plan import Plan as Plan
from .core.presets import preset_names as preset_names
from .core.threads import run_on_threads as run_on_threads
from .core.workload import RewardSignal as RewardSignal, Workload as Workload
from .lab.export import export as export, report as report
from .lab.jobs import Monitor as Monitor
from .lab.panels.compare import ComparePanel as ComparePanel
from .lab.panels.controls import OptimizationControls as OptimizationControls
from .lab.panels.experiments import (
    AblationPanel as AblationPanel,
    Experiment as Experiment,
    GraphPanel as GraphPanel,
    ProfilePanel as ProfilePanel,
    ProfViewer as ProfViewer,
    SweepPanel as SweepPanel,
    TunePanel as TunePanel,
)
from .lab.panels.loops import LoopPanel as LoopPanel
from .lab.panels.playground import Playground as Playground, ProjectPanel as ProjectPanel
from .lab.panels.training import TrainingPanel as TrainingPanel
from .lab.panels.workload_controls import WorkloadControls as WorkloadControls
from .lab.plots.runs import plot_comparison as plot_comparison, plot_run as plot_run
from .lab.plots.studies import plot_heatmap as plot_heatmap, plot_profile as plot_profile, plot_sweep as plot_sweep
from .lab.plots.timing import (
    plot_overview as plot_overview,
    plot_phases as plot_phases,
    plot_samples as plot_samples,
    plot_speedups as plot_speedups,
    plot_timeline as plot_timeline,
    plot_warmup as plot_warmup,
)
from .lab.plots.training import plot_lanes as plot_lanes, plot_training as plot_training, plot_trial as plot_trial
from .lab.readers.load import load_workload as load_workload
from .lab.runs.comparison import compare_runs as compare_runs
from .lab.runs.diagnosis import diagnose as diagnose
from .lab.runs.inspection import inspect_file as inspect_file
from .lab.runs.project import project as project
from .lab.runs.timers import read_timers as read_timers
from .lab.saved import compare_results as compare_results
from .lab.timing.bench import bench as bench
from .lab.timing.method import Method as Method
from .lab.timing.profiling import profile as profile, read_prof as read_prof
from .lab.timing.result import Result as Result, load_result as load_result
from .lab.timing.sweeps import ablate as ablate, load_sweep as load_sweep, sweep as sweep
from .lab.timing.tuning import tune as tune
from .lab.training.ball import BallBalance as BallBalance
from .lab.training.ball_player import BallPlayer as BallPlayer
from .lab.training.progress import load_training as load_training
from .lab.training.train import train as train
from .lab.training.unity import UnityLink as UnityLink
from .lab.trials.outcome import Trial as Trial, load_trial as load_trial
from .lab.trials.runner import trial as trial
from .optimizations.catalogue import optimization as optimization
from .optimizations.variants import build as build, why_not as why_not
from .optimizations.verify import verify as verify

__version__: str

"""The `sacnb` command line.

Commands import their heavy modules lazily, so that `inspect` and `--help` start without torch.
"""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import yaml
from tqdm import tqdm

import sacnb
from sacnb.core.errors import InputError, SacnbError, SacnbWarning, describe
from sacnb.core.files import check_writable, user_path, write_atomically
from sacnb.core.text import plain_table
from sacnb.core.workload import DESCRIPTIONS, Workload, parse_shapes, parse_sizes, preset_names
from sacnb.train.keys import OWN_LOOPS

from .jobs import Monitor, Progress, StoppedError
from .readers.config import read_config
from .readers.load import load_workload
from .runs.comparison import RunComparison, compare_runs
from .runs.inspection import inspect_file
from .runs.run import Run, read_run
from .runs.timers import read_timers
from .timing.run_figures import Diagnosis

if TYPE_CHECKING:
    from .timing.result import Result
    from .trials.outcome import Trial

BAD_INPUT = 2
INTERRUPTED = 130
OUTPUTS = ("out", "plot", "report")
PLOTS = {"Result": "plot_overview", "RunComparison": "plot_comparison", "Trial": "plot_trial"}
ABOUT = """Find out what slows a Unity ML-Agents run, and make its SAC or PPO faster.

To train faster, install sacnb beside mlagents 1.1.0. It is a plugin of mlagents-learn, and one line of your config
turns it on: change trainer_type from ppo to sacnb_ppo, or from sac to sacnb."""
SIZES = ("continuous", "batch_size", "hidden_units", "num_layers", "memory_size", "sequence_length", "replay_size")
TIMING = {
    "agents": (int, "in a batch when acting (12)"),
    "updates_per_call": (int, "updates in one call (1)"),
    "rounds": (int, "interleaved rounds (12)"),
    "seconds": (float, "per variant and round (0.15)"),
    "seed": (int, "for weights, data and the order of rounds (0)"),
    "max_workers": (int, "processes alive at once (4)"),
    "timeout": (float, "seconds after which a silent worker counts as hung (600)"),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the named arguments that are not None."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _workload(arguments: argparse.Namespace) -> Workload:
    """Load the workload that the arguments describe. The default is the 3DBall preset."""
    given = _given(arguments, "preset", "config", "demo", "run", "behavior", "checkpoint", "image_layout", *SIZES)
    given |= _given(arguments, "trainer_type")
    if not given.keys() & {"preset", "config", "demo", "run"} and not arguments.observations:
        given["preset"] = "3DBall"
    for name, parse in (("observations", parse_shapes), ("branches", parse_sizes), ("goals", parse_sizes)):
        if (text := getattr(arguments, name)) is not None:
            given[name] = parse(text)
    return load_workload(**given)


@contextmanager
def _progress(says_stages: bool = False) -> Iterator[Monitor]:
    """Yield a monitor that draws a progress bar. Without a terminal, `says_stages` prints a line per stage."""
    with tqdm(total=1, disable=None, leave=False, bar_format="{percentage:3.0f}% |{bar:20}| {desc}") as bar:

        def show(now: Progress) -> None:
            bar.n = min(now.fraction, 1)
            bar.set_description_str(now.message)
            if says_stages and bar.disable and now.partial is None:
                print(f"{now.fraction:4.0%} {now.message}", file=sys.stderr, flush=True)

        yield Monitor(show)


def _configured_variant(config: str, workload: Workload) -> list[str]:
    """Return the config's optimizations as a one-variant list, or warn and return [] if they cannot run.

    The files under the config's `imports` are not executed.
    """
    from sacnb.core.optimizations.variants import why_not

    parsed = read_config(config)
    behavior = parsed.behaviors.get(workload.name, parsed.default)
    variant = "+".join(behavior.optimizations) if behavior else "fast"
    if reason := why_not(workload, variant):
        warnings.warn(f"The config's optimizations are not timed: {reason}.", SacnbWarning, stacklevel=1)
        return []
    return [variant]


def _compare(arguments: argparse.Namespace, workload: Workload, run: Run | None, monitor: Monitor) -> "Result":
    """Run `bench` or `tune`, add the run's projection, and return the result against the chosen reference."""
    from sacnb.core.optimizations.variants import variant_name

    from .runs.project import default_variants, with_projection
    from .timing import bench as runner, tuning

    options = _given(arguments, "mode", *TIMING)
    reference = "baseline"
    if arguments.command == "tune":
        compare = partial(tuning.tune, workload, arguments.budget, **options)
    else:
        usual = default_variants() if run else ["fast"]
        if arguments.config and not arguments.variants:
            usual += _configured_variant(arguments.config, workload)
        names = list(runner.labelled(arguments.variants or usual).values())
        if (reference := variant_name(arguments.reference)) not in ("baseline", *names):
            names.insert(0, reference)
        compare = partial(runner.bench, workload, names, **options)
    result = compare(monitor=monitor)
    if run:
        with_projection(result, run, workload)
    if reference in result.possible_references:
        return result.against(reference)
    if reference != "baseline":
        result.notes.append(f"The reference is the baseline, because {reference} was not verified.")
    return result


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Raise if an output file is not writable or the plot format is unknown."""
    if arguments.plot and Path(arguments.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{arguments.plot}: a plot is written as .png, .svg or .pdf")
    for path in _given(arguments, *OUTPUTS).values():
        check_writable(path)


def _take_folder_as_run(arguments: argparse.Namespace) -> None:
    """Treat a path in the preset position as `--run`, as in `sacnb bench DIR`. A preset name takes precedence."""
    word = arguments.preset
    if not word or word.lower() in map(str.lower, preset_names()):
        return
    if (
        user_path(word).is_dir()
        or Path(word).suffix.lower() == ".zip"
        or (Path(word).parts[1:] and not Path(word).suffix)
    ):
        if arguments.run:
            raise InputError(f"give one run, not both {word} and {arguments.run}")
        arguments.preset = None
        arguments.run = word


def _run(arguments: argparse.Namespace) -> Run | None:
    """Return the run that `--run` or `--timers` names, or None."""
    if arguments.run:
        return read_run(arguments.run, arguments.timers)
    return Run(Path(arguments.timers).name, read_timers(arguments.timers)) if arguments.timers else None


def _warn_of_unused(arguments: argparse.Namespace, workload: Workload) -> None:
    """Warn about flags that have no effect with the other arguments."""
    needs = {
        "agents": (arguments.mode == "act", "--mode act"),
        "updates_per_call": (arguments.mode != "act", "--mode update"),
        "sequence_length": (workload.memory_size, "an LSTM (--memory-size)"),
        "image_layout": (arguments.demo or arguments.run, "a recording or a run"),
    }
    for name in _given(arguments, *needs):
        is_used, condition = needs[name]
        if not is_used:
            warnings.warn(f"{_flag(name)} has no effect without {condition}.", SacnbWarning, stacklevel=1)


def _measure(arguments: argparse.Namespace) -> int:
    """Handle `bench` and `tune`. The inputs and output paths are checked before the timing starts."""
    _take_folder_as_run(arguments)
    workload = _workload(arguments)
    run = _run(arguments)
    _check_outputs(arguments)
    _warn_of_unused(arguments, workload)
    with _progress() as monitor:
        result = _compare(arguments, workload, run, monitor)
    try:
        _print_result(result)
    finally:  # save the files even if stdout is a closed pipe
        all_saved = not result.variants or _save(result, arguments)
    return INTERRUPTED if result.stopped else 0 if all_saved else BAD_INPUT


def _print_result(result: "Result") -> None:
    from .timing import result as summary

    print(result, flush=True)
    if lines := summary.plugin_lines(result):
        print(f"\n{summary.CONFIG_ADVICE}\n\n{lines}")


def _write(result: "Result | RunComparison | Trial", kind: str, path: str) -> None:
    """Write the result as JSON, a plot or a report. `kind` is one of OUTPUTS."""
    if kind == "out":
        write_atomically(path, result.to_json())
    elif kind == "plot":
        plot = getattr(sacnb, PLOTS[type(result).__name__])(result)
        write_atomically(path, plot.encoded(Path(path).suffix[1:].lower(), 150))
    else:
        sacnb.report(result, path)


def _save(result: "Result | RunComparison | Trial", arguments: argparse.Namespace) -> bool:
    """Write each requested output file, even if another fails. Return whether all were written."""
    all_saved = True
    for kind, path in _given(arguments, *OUTPUTS).items():
        try:
            _write(result, kind, path)
        except Exception as error:
            print(f"sacnb: --{kind} was not written: {describe(error)}", file=sys.stderr)
            all_saved = False
    return all_saved


def _list(arguments: argparse.Namespace) -> int:
    from sacnb.core.optimizations.catalogue import CATALOGUE

    rows = [["name", "available", "what it does"]]
    for entry in CATALOGUE.values():
        value = "" if not entry.option else f"={entry.option.hint}" if entry.is_setting else f"[={entry.option.hint}]"
        reason = entry.unavailable() or entry.limitation()
        available = "no" if entry.unavailable() else "partly" if reason else "yes"
        rows.append([entry.name + value, available, entry.summary + (f" Here, {reason}." if reason else "")])
    print(plain_table(rows))
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    facts = inspect_file(arguments.file, arguments.image_layout)
    if arguments.json:
        for warning in facts.pop("warnings", ()):
            print(f"sacnb: warning: {arguments.file}: {warning}", file=sys.stderr)
        print(json.dumps(facts, indent=2))
        return 0
    if diagnosis := facts.pop("diagnosis", None):
        print(f"{msgspec.convert(diagnosis, Diagnosis)}\n")
    shown = {key: value for key, value in facts.items() if key != "seconds"}  # already in the diagnosis
    style = None if any(isinstance(value, dict | list) for value in shown.values()) else False  # block style at the top
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, width=120, default_flow_style=style), end="")
    return 0


def _compare_runs(arguments: argparse.Namespace) -> int:
    comparison = compare_runs(arguments.first, arguments.second)
    _check_outputs(arguments)
    try:
        print(comparison.to_json() if arguments.json else comparison, flush=True)
    finally:
        all_saved = _save(comparison, arguments)
    return 0 if all_saved else BAD_INPUT


def _train(arguments: argparse.Namespace) -> int:
    from .training.command import run_training

    with _progress() as monitor:
        training = run_training(arguments, monitor)
    print(f"{training}\n{'Stopped; saved' if training.stopped else 'Saved'} {training.checkpoint}")
    return INTERRUPTED if training.stopped else 0


def _trial(arguments: argparse.Namespace) -> int:
    names = ("seconds", "optimizations", "behavior", "no_graphics", "time_scale", "num_areas", "env_args")
    options = _given(arguments, *names, "unity_ms", "agents", "trainer_type")
    if arguments.config and (unused := options.keys() & {"unity_ms", "agents", "trainer_type"}):
        raise InputError(f"{_flag(unused.pop())} is for the ball task: a build and its config have their own")
    if arguments.loops:
        options["loops"] = arguments.loops.replace(",", " ").split()
    _check_outputs(arguments)
    with _progress(says_stages=True) as monitor:
        outcome = sacnb.trial(
            arguments.build, arguments.config, num_envs=arguments.num_envs, monitor=monitor, **options
        )
    try:
        print(outcome, flush=True)
    finally:
        all_saved = not outcome.points or _save(outcome, arguments)
    is_complete = all_saved and (outcome.best or not outcome.failures)
    return INTERRUPTED if outcome.stopped else 0 if is_complete else BAD_INPUT


def _add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("build", metavar="BUILD", help="a Unity build, or ball for the ball task")
    parser.add_argument("--config", metavar="F", help="the build's trainer YAML")
    parser.add_argument("--num-envs", default="1", metavar="1,2,4", help="the numbers of environments to try (1)")
    parser.add_argument("--seconds", type=float, metavar="N", help="to time each loop with each number (20)")
    parser.add_argument("--loops", metavar="A,B", help="of stock, in_order and fast (all that can run here)")
    parser.add_argument("--with", dest="optimizations", metavar="A+B", help="the variant (the config's, else fast)")
    parser.add_argument("--behavior", metavar="NAME", help="the one to train, where ML-Agents is not installed")
    unity = parser.add_argument_group("the build, as in mlagents-learn")
    unity.add_argument("--no-graphics", action="store_true")
    unity.add_argument("--time-scale", type=float, metavar="N")
    unity.add_argument("--num-areas", type=int, metavar="N")
    unity.add_argument("--env-args", nargs=argparse.REMAINDER, help="all that follows goes to the build")
    ball = parser.add_argument_group("the ball task")
    ball.add_argument("--unity-ms", type=float, metavar="N", help="how long each of its steps takes (4)")
    ball.add_argument("--agents", type=int, metavar="N", help="in each environment (12)")
    ball.add_argument("--trainer-type", choices=list(DESCRIPTIONS), help="the algorithm (ppo)")
    _add_outputs(parser, "every point, with its blocks")
    parser.set_defaults(handle=_trial)


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env", nargs="?", default="ball", metavar="ENV", help="ball, ball-discrete, editor or a Unity build"
    )
    parser.add_argument("--config", metavar="F", help="a trainer YAML; else the ball task's own, or the defaults")
    parser.add_argument("--trainer-type", choices=list(DESCRIPTIONS), help="the algorithm (the config's, else sac)")
    parser.add_argument("--behavior", metavar="NAME", help="which one, if the environment has several")
    parser.add_argument("--with", dest="variant", metavar="A+B", help="the variant (the config's, else fast)")
    parser.add_argument("--steps", type=int, metavar="N", help="the step count to reach (max_steps)")
    parser.add_argument("--seed", type=int, metavar="N", help="the config's, else 0")
    parser.add_argument("--run-id", default="sacnb", metavar="ID", help="saves RESULTS/ID/<behaviour>/checkpoint.pt")
    parser.add_argument("--results-dir", default="results", metavar="RESULTS")
    parser.add_argument("--resume", action="store_true", help="go on from that checkpoint")
    unity = parser.add_argument_group("Unity", "A flag that is not given comes from the config, if that has it.")
    unity.add_argument("--num-envs", type=int, metavar="N", help="copies of the build or the task (1)")
    unity.add_argument("--loop", choices=OWN_LOOPS, help="fast learns while Unity works (fast)")
    unity.add_argument("--port", type=int, metavar="N", help="5004 for the Editor, 5005 for a build")
    unity.add_argument("--host", help="where to listen (localhost); the link has no authentication")
    unity.add_argument("--timeout", type=float, metavar="SECONDS", help="to wait for Unity (60)")
    unity.add_argument("--time-scale", type=float, metavar="N", help="of the game (20)")
    for side in ("--width", "--height"):
        unity.add_argument(side, type=int, metavar="PIXELS", help="of a build's window (84)")
    unity.add_argument("--no-graphics", action="store_true", default=None)
    unity.add_argument("--image-layout", choices=["chw", "hwc"], help="for raw images that could be either")
    parser.set_defaults(handle=_train)


def _add_outputs(parser: argparse.ArgumentParser, content: str) -> None:
    """Add `--out`, `--plot` and `--report`. `content` is the help text of `--out`."""
    output = parser.add_argument_group("output")
    output.add_argument("--out", metavar="F.json", help=content)
    output.add_argument("--plot", metavar="F.png", help="the plots, as PNG, SVG or PDF")
    output.add_argument("--report", metavar="F.html", help="a self-contained page")


def _add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `bench` and `tune` share."""
    workload = parser.add_argument_group("workload")
    workload.add_argument(
        "preset", nargs="?", metavar="RUN|PRESET", help="a run's folder, or a Unity example's sizes (3DBall)"
    )
    workload.add_argument("--trainer-type", choices=list(DESCRIPTIONS), help="whose settings a preset has (sac)")
    workload.add_argument("--config", metavar="F", help="a trainer YAML")
    workload.add_argument("--demo", metavar="F", help="a .demo recording, or a folder of them")
    workload.add_argument("--run", metavar="DIR", help="results/<run-id>: all that is needed to time and project it")
    workload.add_argument("--behavior", metavar="NAME", help="which one, if the config has several")
    workload.add_argument("--checkpoint", metavar="F", help="a checkpoint.pt with the starting weights")
    workload.add_argument("--image-layout", choices=["chw", "hwc"], help="for a recording whose images could be either")
    workload.add_argument("--observations", metavar="SHAPES", help="such as 8 or 3x64x84,8")
    workload.add_argument("--branches", metavar="SIZES", help="discrete branches, such as 3,2")
    workload.add_argument("--goals", metavar="INDICES", help="observations that are goal signals, from 0")
    for name in SIZES:
        workload.add_argument(_flag(name), type=int, metavar="N")
    timing = parser.add_argument_group("timing")
    timing.add_argument("--mode", choices=["update", "act"], help="what to time (update)")
    for name, (kind, text) in TIMING.items():
        timing.add_argument(_flag(name), type=kind, metavar="N", help=text)
    workload.add_argument("--timers", metavar="F", help="a run's timers.json, to project its whole time")
    _add_outputs(parser, "the result, with raw samples")
    parser.set_defaults(handle=_measure)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sacnb", description=ABOUT)
    parser.add_argument("--version", action="version", version=f"sacnb {sacnb.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("lab", help="open the playground; any flags go to JupyterLab")
    listing = commands.add_parser("list", help="every optimization, and whether it is available here")
    listing.set_defaults(handle=_list)
    bench = commands.add_parser("bench", help="check variants against the baseline, and time them")
    bench.add_argument(
        "--with", dest="variants", action="append", metavar="A+B", help="a variant; repeat for more (fast)"
    )
    bench.add_argument("--reference", default="baseline", metavar="A+B", help="compare the others with this variant")
    _add_measuring_arguments(bench)
    tune = commands.add_parser("tune", help="search for the fastest verified variant")
    tune.add_argument("--budget", type=float, default=60, metavar="SECONDS", help="how long to take (60)")
    _add_measuring_arguments(tune)
    inspect = commands.add_parser("inspect", help="diagnose a run folder, or say what a config or .demo holds")
    inspect.add_argument("file", metavar="FILE")
    inspect.add_argument("--json", action="store_true")
    inspect.add_argument("--image-layout", choices=["chw", "hwc"], help="for a recording whose images could be either")
    inspect.set_defaults(handle=_inspect)
    compare = commands.add_parser("compare", help="of two runs, which was faster, and did they learn the same?")
    for name in ("first", "second"):
        compare.add_argument(name, metavar=name.upper())
    compare.add_argument("--json", action="store_true")
    _add_outputs(compare, "what --json prints")
    compare.set_defaults(handle=_compare_runs)
    trial = commands.add_parser("trial", help="time short real runs of a build, by loop and number of environments")
    _add_trial_arguments(trial)
    train = commands.add_parser("train", help="train on the ball task, a Unity build or the Editor")
    _add_training_arguments(train)
    for command in (listing, bench, tune, trial, train):
        text = "a file with optimizations of your own; repeat for more"
        command.add_argument("--import", dest="imports", action="append", metavar="F.py", help=text)
    return parser


def _show_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
    source = "sacnb: warning" if issubclass(category, SacnbWarning) else category.__name__
    print(f"{source}: {message}", file=sys.stderr)


def main(words: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. `words` defaults to the process's arguments."""
    words = list(sys.argv[1:] if words is None else words)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot encode every character
    try:
        if words[:1] == ["lab"]:
            from .jupyter import open_lab

            return open_lab(words[1:])
        arguments = _parser().parse_args(words)
        with warnings.catch_warnings():
            warnings.simplefilter("always", SacnbWarning)
            warnings.showwarning = _show_warning
            if getattr(arguments, "imports", None):
                from sacnb.core.optimizations.catalogue import run_imports

                run_imports(arguments.imports)
            return arguments.handle(arguments)
    except SacnbError as error:
        print(f"sacnb: {error}", file=sys.stderr)
        return BAD_INPUT
    except BrokenPipeError:  # as with `sacnb list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (KeyboardInterrupt, StoppedError):
        return INTERRUPTED

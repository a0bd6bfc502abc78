"""The commands and flags of the `sacnb` command line."""

import argparse
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

import sacnb
from sacnb.core.aliases import NamedValues
from sacnb.core.description import DESCRIPTIONS
from sacnb.core.workload import Workload
from sacnb.unity.keys import OWN_LOOPS

from . import defaults
from .defaults import ENGINE_DEFAULTS
from .timing.method import Method

ABOUT = """Find out what slows a Unity ML-Agents run, and make its SAC or PPO faster.

To train faster, install sacnb beside mlagents 1.1.0. It is a plugin of mlagents-learn, and one line of your config
turns it on: change trainer_type from ppo to sacnb_ppo, or from sac to sacnb."""


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _add_imports(command: ArgumentParser) -> None:
    text = "a file with optimizations or an algorithm of your own; repeat for more"
    command.add_argument("--import", dest="imports", action="append", metavar="F.py", help=text)


def _add_trainer_type(group: Any, text: str) -> None:
    group.add_argument("--trainer-type", metavar="NAME", help=f"{', '.join(DESCRIPTIONS)} or an imported one: {text}")


def _add_image_layout(group: Any) -> None:
    group.add_argument("--image-layout", choices=["chw", "hwc"], help="for images whose shape could be either")


def _add_outputs(command: ArgumentParser) -> None:
    add = command.add_argument_group("output").add_argument
    add("--out", metavar="F.json", help="the result, with all its samples")
    add("--plot", metavar="F.png", help="the plots, as PNG, SVG or PDF")
    add("--report", metavar="F.html", help="a self-contained page")


def _add_workload(command: ArgumentParser) -> None:
    group = command.add_argument_group("workload")
    add = group.add_argument
    add("preset", metavar="PRESET", nargs="?", help=f"a run's folder, or a Unity example's sizes ({defaults.PRESET})")
    _add_trainer_type(group, f"whose settings a preset has ({Workload.trainer_type})")
    add("--config", metavar="F", help="a trainer YAML")
    add("--demo", metavar="F", help="a .demo recording, or a folder of them")
    add("--run", metavar="DIR", help="results/<run-id>: all that is needed to time and project it")
    add("--timers", metavar="F", help="a run's timers.json, to project its whole time")
    add("--behavior", metavar="NAME", help="which one, if the config has several")
    add("--checkpoint", metavar="F", help="a checkpoint.pt with the starting weights")
    _add_image_layout(group)
    add("--observations", metavar="SHAPES", help="such as 8 or 3x64x84,8")
    add("--continuous", type=int, metavar="N", help="continuous actions")
    add("--branches", metavar="SIZES", help="discrete branches, such as 3,2")
    add("--goals", metavar="INDICES", help="observations that are goal signals, from 0")
    add("--batch-size", type=int, metavar="N", help="rows in an update")
    add("--hidden-units", type=int, metavar="N", help="the width of a layer")
    add("--num-layers", type=int, metavar="N", help="hidden layers")
    add("--memory-size", type=int, metavar="N", help="the size of an LSTM's memory")
    add("--sequence-length", type=int, metavar="N", help="steps that an LSTM learns from at once")
    add("--replay-size", type=int, metavar="N", help="rows in the replay buffer")


def _add_timing(command: ArgumentParser) -> None:
    add = command.add_argument_group("timing").add_argument
    add("--mode", choices=["update", "act"], help=f"what to time ({Method.mode})")
    add("--agents", type=int, metavar="N", help=f"in a batch when acting ({Method.agents})")
    add("--updates-per-call", type=int, metavar="N", help=f"updates in one call ({Method.updates_per_call})")
    add("--rounds", type=int, metavar="N", help=f"interleaved rounds ({Method.rounds})")
    add("--seconds", type=float, help=f"per variant and round ({Method.seconds})")
    add("--seed", type=int, metavar="N", help=f"for weights, data and the order of rounds ({Method.seed})")
    add("--max-workers", type=int, metavar="N", help=f"processes alive at once ({Method.max_workers})")
    add("--timeout", type=float, metavar="SECONDS", help=f"after which a worker counts as hung ({Method.timeout:g})")


def _add_player(group: Any) -> None:
    group.add_argument("--no-graphics", action="store_true", help="do not render")
    group.add_argument("--time-scale", type=float, metavar="X", help=f"of the game ({ENGINE_DEFAULTS['time_scale']})")


def _add_measuring(command: ArgumentParser) -> None:
    _add_imports(command)
    _add_workload(command)
    _add_timing(command)
    _add_outputs(command)


def _doctor(command: ArgumentParser) -> None:
    command.add_argument("config", metavar="CONFIG", nargs="?", help="a trainer YAML")


def _bench(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--with", dest="optimizations", action="append", metavar="A+B", help="a variant; repeat for more (fast)")
    add("--reference", metavar="A+B", help="compare the others with this variant")
    _add_measuring(command)


def _tune(command: ArgumentParser) -> None:
    command.add_argument(
        "--budget", type=float, metavar="SECONDS", help=f"how long to take ({defaults.TUNING_SECONDS})"
    )
    _add_measuring(command)


def _inspect(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a run's folder, config, recording, timers.json or saved result")
    command.add_argument("--json", action="store_true", help="print JSON")
    _add_image_layout(command)


def _compare(command: ArgumentParser) -> None:
    add = command.add_argument
    add("runs", metavar="RUNS", nargs="+", help="two runs or two saved results; with --against, one side's seeds")
    add("--against", metavar="RUN", nargs="+", help="the other side's seeds")
    add("--json", action="store_true", help="print JSON")
    _add_outputs(command)


def _trial(command: ArgumentParser) -> None:
    add = command.add_argument
    add("build", metavar="BUILD", help="a Unity build, editor to wait for Play, or ball for the ball task")
    add("--config", metavar="F", help="its trainer YAML")
    add("--num-envs", metavar="1,2,4", help="the numbers of environments to try (1)")
    add("--seconds", type=float, help=f"to time each loop with each number ({defaults.TRIAL_SECONDS})")
    add("--loops", metavar="A,B", help="of stock, in_order and fast (all that can run here)")
    add("--with", dest="optimizations", metavar="A+B", help="the variant (the config's, else fast)")
    add("--behavior", metavar="NAME", help="the one to train, where ML-Agents is not installed")
    _add_imports(command)

    build = command.add_argument_group("the build, as in mlagents-learn")
    _add_player(build)
    build.add_argument("--num-areas", type=int, metavar="N", help="training areas (1)")
    build.add_argument("--base-port", type=int, metavar="N", help="the first player's port (a free one)")
    build.add_argument("--env-args", nargs=argparse.REMAINDER, help="all that follows goes to the build")

    ball = command.add_argument_group("the ball task")
    ball.add_argument("--unity-ms", type=float, metavar="X", help=f"how long each step takes ({defaults.UNITY_MS})")
    ball.add_argument("--agents", type=int, metavar="N", help=f"in each environment ({defaults.AGENTS})")
    _add_trainer_type(ball, f"the algorithm ({defaults.TRIAL_ALGORITHM})")
    _add_outputs(command)


def _train(command: ArgumentParser) -> None:
    add = command.add_argument
    add("env", metavar="ENV", nargs="?", help="ball, ball-discrete, editor or a Unity build (ball)")
    add("--config", metavar="F", help="a trainer YAML; else the ball task's own, or the defaults")
    _add_trainer_type(command, f"the algorithm (the config's, else {Workload.trainer_type})")
    add("--behavior", metavar="NAME", help="which one, if the environment has several")
    add("--with", dest="optimizations", metavar="A+B", help="the variant (the config's, else fast)")
    add("--steps", type=int, metavar="N", help="the step count to reach (max_steps)")
    add("--seed", type=int, metavar="N", help="the config's, else 0")
    add("--run-id", metavar="ID", help=f"saves RESULTS/ID/<behaviour>/checkpoint.pt ({defaults.RUN_ID})")
    add("--results-dir", metavar="RESULTS", help=f"({defaults.RESULTS_DIR})")
    add("--resume", action="store_true", help="go on from that checkpoint")
    _add_imports(command)
    _add_outputs(command)

    unity = command.add_argument_group("Unity (a flag that is not given comes from the config)")
    _add_player(unity)
    _add_image_layout(unity)
    add = unity.add_argument
    add("--num-envs", type=int, metavar="N", help="copies of the build or the task (1)")
    add("--loop", choices=OWN_LOOPS, help="fast learns while Unity works (fast)")
    add("--port", type=int, metavar="N", help="5004 for the Editor, 5005 for a build")
    add("--host", metavar="ADDRESS", help="where to listen (localhost); the link has no authentication")
    add("--timeout", type=float, metavar="SECONDS", help=f"to wait for Unity ({defaults.UNITY_TIMEOUT})")
    add("--width", type=int, metavar="PIXELS", help=f"of a build's window ({ENGINE_DEFAULTS['width']})")
    add("--height", type=int, metavar="PIXELS", help=f"of a build's window ({ENGINE_DEFAULTS['height']})")


def parse(words: Sequence[str]) -> NamedValues:
    """Return the command and the arguments that were given, by keyword. Exit on bad usage or `--help`."""
    parser = ArgumentParser("sacnb", description=ABOUT)
    parser.add_argument("--version", action="version", version=f"sacnb {sacnb.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, argument_default=argparse.SUPPRESS)

    command("lab", "open the playground; any flags go to JupyterLab")
    _doctor(command("doctor", "check that the plugin would train here as asked"))
    _add_imports(command("list", "every optimization, and whether it is available here"))
    _bench(command("bench", "check variants against the baseline, and time them"))
    _tune(command("tune", "search for the fastest verified variant"))
    _inspect(command("inspect", "diagnose a run folder, even while it trains, or print a file of ML-Agents or sacnb"))
    _compare(command("compare", "of two runs, which was faster, and did they learn alike? Or two results"))
    _trial(command("trial", "time short real runs of a build or the Editor, by loop and number of environments"))
    _train(command("train", "train on the ball task, a Unity build or the Editor"))
    return vars(parser.parse_args(words))

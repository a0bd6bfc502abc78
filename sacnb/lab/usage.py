"""The commands and flags of the `sacnb` command line.

Each line of a table has an argument as typed, at least two spaces, and the help text.
"""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import sacnb
from sacnb.core import DESCRIPTIONS, NamedValues

ABOUT = """Find out what slows a Unity ML-Agents run, and make its SAC or PPO faster.

To train faster, install sacnb beside mlagents 1.1.0. It is a plugin of mlagents-learn, and one line of your config
turns it on: change trainer_type from ppo to sacnb_ppo, or from sac to sacnb."""
# A placeholder gives the type of its value. Any other value is text.
TYPES = {"N": int, "PIXELS": int, "X": float, "SECONDS": float}
KEYWORDS = {"--with": "optimizations", "--import": "imports"}  # Python reserves these words
ALGORITHMS = "|".join(DESCRIPTIONS)

IMPORT = "--import F.py...  a file with optimizations of your own; repeat for more"
IMAGE_LAYOUT = "--image-layout chw|hwc  for images whose shape could be either"
OUTPUT = """
--out F.json     the result, with all its samples
--plot F.png     the plots, as PNG, SVG or PDF
--report F.html  a self-contained page
"""
WORKLOAD = f"""
{IMAGE_LAYOUT}
[PRESET]                     a run's folder, or a Unity example's sizes (3DBall)
--trainer-type {ALGORITHMS}  whose settings a preset has (sac)
--config F                   a trainer YAML
--demo F                     a .demo recording, or a folder of them
--run DIR                    results/<run-id>: all that is needed to time and project it
--timers F                   a run's timers.json, to project its whole time
--behavior NAME              which one, if the config has several
--checkpoint F               a checkpoint.pt with the starting weights
--observations SHAPES        such as 8 or 3x64x84,8
--continuous N               continuous actions
--branches SIZES             discrete branches, such as 3,2
--goals INDICES              observations that are goal signals, from 0
--batch-size N               rows in an update
--hidden-units N             the width of a layer
--num-layers N               hidden layers
--memory-size N              the size of an LSTM's memory
--sequence-length N          steps that an LSTM learns from at once
--replay-size N              rows in the replay buffer
"""
TIMING = """
--mode update|act     what to time (update)
--agents N            in a batch when acting (12)
--updates-per-call N  updates in one call (1)
--rounds N            interleaved rounds (12)
--seconds SECONDS     per variant and round (0.15)
--seed N              for weights, data and the order of rounds (0)
--max-workers N       processes alive at once (4)
--timeout SECONDS     after which a silent worker counts as hung (600)
"""
MEASURING = {"workload": WORKLOAD, "timing": TIMING, "output": OUTPUT}
BENCH = f"""
{IMPORT}
--with A+B...    a variant; repeat for more (fast)
--reference A+B  compare the others with this variant
"""
TUNE = f"""
{IMPORT}
--budget SECONDS  how long to take (60)
"""
INSPECT = f"""
{IMAGE_LAYOUT}
FILE    a run's folder, a config, a recording or a timers.json
--json  print JSON
"""
COMPARE = """
RUNS+           two runs' folders; or with --against, one side's seeds
--against RUN+  the other side's seeds
--json          print JSON
"""
TRIAL = f"""
{IMPORT}
BUILD              a Unity build, editor to wait for Play, or ball for the ball task
--config F         its trainer YAML
--num-envs 1,2,4   the numbers of environments to try (1)
--seconds SECONDS  to time each loop with each number (20)
--loops A,B        of stock, in_order and fast (all that can run here)
--with A+B         the variant (the config's, else fast)
--behavior NAME    the one to train, where ML-Agents is not installed
"""
PLAYER = """
--no-graphics   do not render
--time-scale X  of the game (20)
"""
TRIAL_BUILD = f"""
{PLAYER}
--num-areas N   training areas (1)
--base-port N   the first player's port (a free one)
--env-args ...  all that follows goes to the build
"""
TRIAL_BALL = f"""
--unity-ms X                 how long each of its steps takes (4)
--agents N                   in each environment (12)
--trainer-type {ALGORITHMS}  the algorithm (ppo)
"""
TRAIN = f"""
{IMPORT}
[ENV]                        ball, ball-discrete, editor or a Unity build (ball)
--config F                   a trainer YAML; else the ball task's own, or the defaults
--trainer-type {ALGORITHMS}  the algorithm (the config's, else sac)
--behavior NAME              which one, if the environment has several
--with A+B                   the variant (the config's, else fast)
--steps N                    the step count to reach (max_steps)
--seed N                     the config's, else 0
--run-id ID                  saves RESULTS/ID/<behaviour>/checkpoint.pt (sacnb)
--results-dir RESULTS        (results)
--resume                     go on from that checkpoint
"""
TRAIN_UNITY = f"""
{PLAYER}
{IMAGE_LAYOUT}
--num-envs N          copies of the build or the task (1)
--loop fast|in_order  fast learns while Unity works (fast)
--port N              5004 for the Editor, 5005 for a build
--host ADDRESS        where to listen (localhost); the link has no authentication
--timeout SECONDS     to wait for Unity (60)
--width PIXELS        of a build's window (84)
--height PIXELS       of a build's window (84)
"""

# Each command's summary, its main arguments, and further arguments by their heading.
COMMANDS = {
    "lab": ("open the playground; any flags go to JupyterLab", "", {}),
    "doctor": ("check that the plugin would train here as asked", "[CONFIG]  a trainer YAML", {}),
    "list": ("every optimization, and whether it is available here", IMPORT, {}),
    "bench": ("check variants against the baseline, and time them", BENCH, MEASURING),
    "tune": ("search for the fastest verified variant", TUNE, MEASURING),
    "inspect": ("diagnose a run folder, even while it trains, or say what a config or .demo holds", INSPECT, {}),
    "compare": ("of two runs, which was faster, and did they learn the same?", COMPARE, {"output": OUTPUT}),
    "trial": (
        "time short real runs of a build or the Editor, by loop and number of environments",
        TRIAL,
        {"the build, as in mlagents-learn": TRIAL_BUILD, "the ball task": TRIAL_BALL, "output": OUTPUT},
    ),
    "train": (
        "train on the ball task, a Unity build or the Editor",
        TRAIN,
        {"Unity (a flag that is not given comes from the config)": TRAIN_UNITY},
    ),
}


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _add_arguments(group: Any, table: str) -> None:
    """Add a table's arguments. `[A]` is optional, `A+` is several, `a|b` is a choice, and `--flag A...` repeats."""
    for usage, text in re.findall(r"(.+?)  +(.+)", table):
        name, _, value = usage.partition(" ")
        add = partial(group.add_argument, name, help=text, dest=KEYWORDS.get(name))
        if not name.startswith("--"):
            word = name.strip("[]+")
            group.add_argument(word.lower(), metavar=word, nargs={"]": "?", "+": "+"}.get(name[-1]), help=text)
        elif not value:
            add(action="store_true")
        elif value == "...":
            add(nargs=argparse.REMAINDER)
        elif value.endswith("+"):
            add(nargs="+", metavar=value.rstrip("+"))
        elif value.endswith("..."):
            add(action="append", metavar=value.rstrip("."))
        elif "|" in value:
            add(choices=value.split("|"))
        else:
            add(type=TYPES.get(value), metavar=value)


def parse(words: Sequence[str]) -> NamedValues:
    """Return the command and the arguments that were given, by keyword. Exit on bad usage or `--help`."""
    parser = argparse.ArgumentParser("sacnb", description=ABOUT)
    parser.add_argument("--version", action="version", version=f"sacnb {sacnb.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, main, groups) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, argument_default=argparse.SUPPRESS)
        _add_arguments(command, main)
        for heading, table in groups.items():
            _add_arguments(command.add_argument_group(heading), table)
    return vars(parser.parse_args(words))

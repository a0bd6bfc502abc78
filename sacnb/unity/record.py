"""Define what a training run records: `run_logs/sacnb.json`, and the names of sacnb's timers.

The JSON file says which update, loop and device actually trained each behaviour.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sacnb.core.files import FORMAT_VERSION, read_stored, write_atomically

RECORD_FILE = "run_logs/sacnb.json"
STOCK = "stock"
CHECKPOINT = "checkpoint.pt"

UNITY_STEP = "UnityEnvironment.step"

START_UP_CHECK = "sacnb start-up check"  # the plugin's timer; the updates under it do not count as training
MODULES = "sacnb reward modules"  # the plugin's timer; ML-Agents has none for them
# The timers of the plugin's updates, by algorithm.
UPDATE_TIMERS = {"sac": "SacnbOptimizer.update", "ppo": "SacnbPpoOptimizer.update"}
# timers of sacnb's loop
WAITING = "sacnb waits for Unity"
LOST_PLAYER = "sacnb restarts a player"
# metadata keys that sacnb's loop adds to the timers
LOOP = "sacnb_loop"
PLAYERS = "sacnb_players"

# What a loop tells its observer: an activity's name, the player's number or TRAINER, its start and its end.
Activity = tuple[str, int, float, float]
TRAINER = -1


@dataclass
class BehaviorRecord:
    """The update and device that trained one behaviour."""

    asked: str  # the variant in the config
    update: str  # the parts that ran, or "stock" for ML-Agents' update
    device: str
    reason: str = ""  # why sacnb chose this update or device
    fell_back: bool = False  # to the stock update, because the variant failed
    exact: bool = True  # False if the variant changes the maths on purpose


@dataclass
class RunRecord:
    """The contents of `run_logs/sacnb.json`."""

    sacnb: str  # sacnb's version
    started: str  # the `start_time_seconds` of the timers that this record belongs to
    loop: str
    loop_reason: str = ""  # why the run fell back to ML-Agents' loop
    behaviors: dict[str, BehaviorRecord] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def save(self, run: Path) -> None:
        write_atomically(run / RECORD_FILE, json.dumps(asdict(self), indent=2))


def read_record(run: Path) -> RunRecord | None:
    """Return the record of the run's latest start with sacnb, if there was one."""
    file = run / RECORD_FILE
    return read_stored(file, RunRecord, "record", "started") if file.exists() else None

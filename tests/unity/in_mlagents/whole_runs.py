"""`mlagents-learn` in this process, against stand-in players in others, with a record of all that happened."""

import copy
import json
import queue
import threading
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import yaml
from mlagents.plugins.stats_writer import get_default_stats_writers
from mlagents.trainers import learn, subprocess_env_manager
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.stats import StatsReporter, StatsWriter
from mlagents.trainers.training_status import GlobalTrainingStatus
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.timers import reset_timers
from stand_in import as_build
from trainers import behaviors_of

from sacnb.core.recorder import Recorder
from sacnb.unity import plugin
from sacnb.unity.plugin.saver import SacnbSaver
from sacnb.unity.sockets import free_port


class ThreadsQueue(queue.Queue):
    """For ML-Agents' workers as threads, which its polling would starve."""

    close = join_thread = staticmethod(lambda: None)

    def get_nowait(self):
        return self.get(timeout=0.0005)


@dataclass
class Run(StatsWriter):
    folder: Path
    port: int = field(default_factory=lambda: free_port(3))
    summaries: list = field(default_factory=list)
    trajectories: dict = field(default_factory=lambda: defaultdict(list))  # that sacnb recorded, by behaviour

    def write_stats(self, category, values, step):
        self.summaries.append(
            (category, step, {name: list(map(float, each.full_dist)) for name, each in values.items()})
        )

    def values(self, statistic):
        return [value for *_, values in self.summaries for value in values.get(statistic, [])]

    @property
    def results(self):
        return self.folder / "results" / "ppo"

    def heard_by(self, player=0):
        """Its further arguments, and the replies that it got."""
        heard = json.loads((self.folder / f"{self.port + player}.json").read_text(encoding="utf-8"))
        return heard["arguments"], [UnityMessageProto.FromString(bytes.fromhex(each)) for each in heard["replies"]]

    def learn(self, config, *flags, player=(), exports=False):
        """Without `player` it waits for the Editor."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
        words = [self.folder / "config.yaml", "--results-dir", self.folder / "results", "--seed", 1]
        if player is not None:
            build = as_build(self.folder, "--transcripts", str(self.folder), *map(str, player))
            words += ["--env", build, "--base-port", self.port]
        behaviors_of({})  # it registers the trainers
        options = RunOptions.from_argparse(learn.parser.parse_args(list(map(str, [*words, *flags]))))
        record = Recorder.record

        def recording(recorder, trajectories, *arguments):
            self.trajectories[recorder.workload.name] += copy.deepcopy(trajectories)
            return record(recorder, trajectories, *arguments)

        def writers(options):
            return [self, *get_default_stats_writers(options), *plugin.before_run(options)]

        replaced = [
            (learn, "register_stats_writer_plugins", writers),
            (learn.UnityEnvironment, "DEFAULT_EDITOR_PORT", self.port),
            (subprocess_env_manager, "Process", threading.Thread),  # gRPC does not survive a fork
            (subprocess_env_manager, "Queue", ThreadsQueue),
            (Recorder, "record", recording),
            (StatsReporter, "writers", []),
            (TorchModelSaver, "export", mock.Mock()),  # ML-Agents' own fails on recent torch
        ]
        if not exports:
            replaced += [(SacnbSaver, "export", mock.Mock()), (SacnbSaver, "copy_final_model", mock.Mock())]
        StatsReporter.stats_dict.clear(), GlobalTrainingStatus.saved_state.clear(), reset_timers()
        with ExitStack() as stack:
            for owner, name, value in replaced:
                stack.enter_context(mock.patch.object(owner, name, value))
            learn.run_cli(options)
        return self


def behavior(trainer="sacnb_ppo", steps=600, memory=None, hyperparameters=(), loop=None, **sections):
    own = {"buffer_size": 10**4, "steps_per_update": 30} if trainer in ("sac", "sacnb") else {"buffer_size": 96}
    own |= {"batch_size": 32, **dict(hyperparameters)}
    if loop:
        own["loop"] = loop
    network = {"hidden_units": 8, "num_layers": 1, "normalize": True, "memory": memory}
    usual = {"trainer_type": trainer, "max_steps": steps, "summary_freq": 100, "time_horizon": 7}
    return usual | {"hyperparameters": own, "network_settings": network} | sections

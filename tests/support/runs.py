"""Run folders with made-up timers and statistics. tests/lab/runs/test_real_folders.py holds them to real ones."""

import json

import torch
import yaml
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

import sacnb

STARTED = 1_800_000_000


def timer(total, count=1, **children):
    return {
        "total": total,
        "count": count,
        "children": {name.replace("__", "."): node for name, node in children.items()},
    }


SAC = timer(80, OffPolicyTrainer___update_policy=timer(80, TorchSACOptimizer__update=timer(60, 2000)))
STEPPING = timer(15, TorchPolicy__evaluate=timer(5), worker_root=timer(99, UnityEnvironment__step=timer(9)))
PLAIN = timer(100, env_step=STEPPING, trainer_advance=timer(84, _update_policy=SAC))


def timers(steps=(50_000, 1_000_000, 20), acting=300, unity=320, update=50, around=150, play=30, players=1, **metadata):
    """PPO for 1,000 s, with 100,000 steps of Unity and 100 rounds of 30 updates. Its messages take 80 s."""
    updating = timer(update + around, 100, TorchPPOOptimizer__update=timer(update, 3000))
    trainer = timer(60 + update + around, process_trajectory=timer(60, 100_000), _update_policy=updating)
    loop = acting + unity + 80 + trainer["total"]
    stepping = timer(players * unity + 20, 100_000, communicator__exchange=timer(players * unity, 100_000))
    workers = timer(0, 100_000, worker_root=timer(players * (loop + play), UnityEnvironment__step=stepping))
    taking = timer(acting, 100_000, TorchPolicy__evaluate=timer(acting, 100_000))
    env_step = timer(acting + unity + 80, 100_000, SubprocessEnvManager___take_step=taking, workers=workers)
    learning = timer(
        play + loop + 10,
        TrainerController___reset_env=timer(play),
        TrainerController__advance=timer(loop, 100_000, env_step=env_step, trainer_advance=trainer),
        TrainerController___save_models=timer(10),
    )
    gauges = {"MyAgent.Step.mean": dict(zip(["min", "max", "count"], steps, strict=True))}
    metadata = {"mlagents_version": "1.1.0", "start_time_seconds": str(STARTED), **metadata}
    return timer(learning["total"], TrainerController__start_learning=learning) | {
        "gauges": gauges,
        "metadata": metadata,
    }


def node(tree, *names):
    """The timer at the end of this path, which may skip levels."""
    for name in names:
        level = [tree]
        while not (found := [each["children"][name] for each in level if name in each["children"]]):
            level = [child for each in level for child in each["children"].values()]
            assert level, name
        tree = found[0]
    return tree


def renamed(tree, old, new):
    return json.loads(json.dumps(tree).replace(old, new))


def write_events(run, rows, began=STARTED + 1, host="desk", behavior="My Agent", has_updated=True, process=77):
    """Each row is a step, its second, and the values by tag. A summary also gets the tags that any real one has."""
    usual = {"Policy/Entropy": 1.4} | ({"Losses/Value Loss": 0.1} if has_updated else {})
    events = [Event(wall_time=began, file_version="brain.Event:2")]
    for step, second, values in rows:
        for tag, value in (usual | values if step else values).items():
            content = (
                {"tensor": {"string_val": [value.encode()]}} if isinstance(value, str) else {"simple_value": value}
            )
            events.append(Event(wall_time=began + second, step=step, summary={"value": [{"tag": tag, **content}]}))
    file = run / behavior / f"events.out.tfevents.{began}.{host}.{process}.0"
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as stream:
        for event in events:
            RecordWriter(stream).write(event.SerializeToString())
    return file


def make_run(folder, behaviors=None, times=None, shapes=None, **sections):
    """Each behaviour that is not None, and that sacnb can train, gets a checkpoint of these shapes."""
    behaviors = {"My Agent": {}} if behaviors is None else behaviors
    network = {"hidden_units": 8, "normalize": True}
    base = {
        "trainer_type": "ppo",
        "hyperparameters": {"batch_size": 16, "buffer_size": 64},
        "network_settings": network,
    }
    config = {"behaviors": {name: base | (own or {}) for name, own in behaviors.items()}, **sections}
    (folder / "run_logs").mkdir(parents=True)
    (folder / "configuration.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    (folder / "run_logs" / "timers.json").write_text(json.dumps(times or timers()), encoding="utf-8")
    for name in (name for name, own in behaviors.items() if own is not None):
        (folder / name).mkdir()
        if config["behaviors"][name]["trainer_type"] not in ("poca", "dqn"):
            sizes = shapes or {"observations": [5, 3], "continuous": 2, "branches": [3, 2]}
            workload = sacnb.load_workload(config=folder / "configuration.yaml", behavior=name, **sizes)
            torch.save(sacnb.build(workload, seed=7, capacity=1).state_dict(), folder / name / "checkpoint.pt")
    return folder

"""Run folders as ML-Agents leaves them, with made-up timers and statistics."""

import json
import struct

import torch
import yaml

import sacnb
from sacnb.lab.readers.events import Event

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
    workers = timer(0, worker_root=timer(players * (loop + play), UnityEnvironment__step=stepping))
    env_step = timer(acting + unity + 80, 100_000, TorchPolicy__evaluate=timer(acting, 100_000), workers=workers)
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


def write_events(run, rows, began=STARTED, host="desk", behavior="My Agent"):
    """Each row is a step, its second, and the values by tag. Nobody here reads the checksums."""
    events = [Event(time=began)]
    for step, second, values in rows:
        for tag, value in values.items():
            content = {"tensor": {"texts": [value.encode()]}} if isinstance(value, str) else {"number": value}
            events.append(Event(time=began + second, step=step, summary={"values": [{"tag": tag, **content}]}))
    records = [event.SerializeToString() for event in events]
    file = run / behavior / f"events.out.tfevents.{began}.{host}.77.0"
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"".join(struct.pack("<Q", len(each)) + b"crc1" + each + b"crc2" for each in records))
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

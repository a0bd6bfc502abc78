"""Records the cases from ML-Agents 1.1.0. Run it with the Python that `benchmarks/environments.py mlagents` prints."""

import json
import sys
from pathlib import Path
from unittest import mock

import cases
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import stock  # noqa: E402
from mlagents.trainers.buffer import AgentBuffer, BufferKey, RewardSignalUtil  # noqa: E402
from mlagents.trainers.trajectory import ObsUtil  # noqa: E402

KEYS = {
    "continuous_actions": BufferKey.CONTINUOUS_ACTION,
    "discrete_actions": BufferKey.DISCRETE_ACTION,
    "action_masks": BufferKey.ACTION_MASK,
    "dones": BufferKey.DONE,
    "masks": BufferKey.MASKS,
    "memories": BufferKey.MEMORY,
    "critic_memories": BufferKey.CRITIC_MEMORY,
    "obs": lambda index: ObsUtil.get_name_at(int(index)),
    "next_obs": lambda index: ObsUtil.get_name_at_next(int(index)),
    "rewards": RewardSignalUtil.rewards_key,
    "returns": RewardSignalUtil.returns_key,
    "advantages": BufferKey.ADVANTAGES,
}


def short(values):
    return [float(f"{value:.5g}") for value in cases.sampled(values)]


def record(case):
    optimizer = stock.optimizer_for(cases.CASES[case][0], cases.behavior(case))
    optimizer.policy.set_step(cases.GLOBAL_STEP)
    modules = optimizer.policy.get_modules() | optimizer.get_modules()
    networks = {name: module for name, module in modules.items() if name.endswith(("Policy", "_network", "critic"))}
    before = {}
    for section, module in networks.items():
        for name, tensor in module.state_dict().items():
            if (values := cases.weight(case, section, name, tuple(tensor.shape))) is not None:
                tensor.copy_(torch.from_numpy(values))
            before[section, name] = tensor.clone()
    statistics = []
    for update in range(cases.UPDATES):
        (columns, noise) = cases.batch(case, update)
        buffer = AgentBuffer()
        if (log_probs := columns.pop("log_probs", None)) is not None:
            buffer[BufferKey.CONTINUOUS_LOG_PROBS].set(list(log_probs[:, : noise.shape[1]]))
            buffer[BufferKey.DISCRETE_LOG_PROBS].set(list(log_probs[:, noise.shape[1] :]))
        for name, values in columns.items():
            group, _, member = name.partition("/")
            buffer[KEYS[group](member) if member else KEYS[group]].set(list(values))
        with mock.patch("torch.randn_like", return_value=torch.from_numpy(noise)):
            reported = optimizer.update(buffer, 0)
        statistics.append({name: value for name, value in reported.items() if value == value})
    return {
        "statistics": statistics,
        "shapes": {
            section: {k: list(v.shape) for k, v in module.state_dict().items()} for section, module in networks.items()
        },
        "moves": {
            section: {name: short(value.detach() - before[section, name]) for name, value in module.named_parameters()}
            for section, module in networks.items()
        },
        "adam_means": {
            name: {index: short(slot["exp_avg"])[:4] for index, slot in module.state_dict()["state"].items()}
            for name, module in modules.items()
            if name.endswith("_optimizer")
        },
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or cases.CASES:
        Path(__file__).with_name(f"{name}.json").write_text(json.dumps(record(name)) + "\n", encoding="utf-8")

"""The cases recorded from ML-Agents. Weights and batches follow from a seed, so only the outcomes are stored."""

import zlib

import numpy as np

UPDATES = 3
ROWS = 12
GLOBAL_STEP = 250
NORMALIZED = {"normalize": True}
CASES = {
    "continuous": ({"observations": [[5], [3]], "continuous": 2}, NORMALIZED),
    "extremes": ({"observations": [[5]], "continuous": 4}, NORMALIZED),
    "discrete": ({"observations": [[6]], "branches": [3, 2]}, {}),
    "hybrid_streams": ({"observations": [[4]], "continuous": 1, "branches": [2, 4]}, {"num_layers": 3}),
    "recurrent": (
        {"observations": [[5]], "continuous": 2, "branches": [3]},
        {"memory": {"memory_size": 8, "sequence_length": 4}, **NORMALIZED},
    ),
    "simple": ({"observations": [[3], [2, 22, 25]], "continuous": 2, "branches": [2]}, NORMALIZED),
    "nature_cnn": ({"observations": [[1, 36, 37]], "branches": [3]}, {"vis_encode_type": "nature_cnn"}),
    "resnet": ({"observations": [[1, 15, 16]], "continuous": 1}, {"vis_encode_type": "resnet"}),
    "match3": ({"observations": [[2, 5, 6]], "branches": [4]}, {"vis_encode_type": "match3"}),
    "attention": (
        {"observations": [[3, 4], [1, 3, 3], [2], [2, 5]], "continuous": 2},
        {"vis_encode_type": "fully_connected"},
    ),
    "entities_only": ({"observations": [[4, 3]], "branches": [2]}, {}),
    "goal": ({"observations": [[2], [4]], "continuous": 2, "goals": [0]}, {"num_layers": 1, **NORMALIZED}),
}
PPO_KINDS = [
    "continuous",
    "extremes",
    "discrete",
    "hybrid_streams",
    "recurrent",
    "simple",
    "resnet",
    "attention",
    "goal",
]
CASES |= {f"ppo_{name}": CASES[name] for name in PPO_KINDS}
CASES |= {"ppo_shared_streams": CASES["hybrid_streams"], "ppo_shared_recurrent": CASES["recurrent"]}


def behavior(case):
    signals = {"extrinsic": {"gamma": 0.95}} | ({"curiosity": {"gamma": 0.8}} if "streams" in case else {})
    own = {"tau": 0.1, "init_entcoef": 0.7}
    if case.startswith("ppo"):
        own = {"beta": 0.1, "epsilon": 0.3, "shared_critic": "shared" in case}
        signals = dict(reversed(signals.items()))
    return {
        "trainer_type": "ppo" if case.startswith("ppo") else "sac",
        "max_steps": 1000,
        "hyperparameters": {"batch_size": ROWS, "learning_rate_schedule": "linear", **own},
        "network_settings": {"hidden_units": 10} | CASES[case][1],
        "reward_signals": signals,
    }


def _random(*words):
    return np.random.RandomState(zlib.crc32(" ".join(map(str, words)).encode()))  # NumPy keeps this stream fixed


def weight(case, section, name, shape):
    """The starting value of one tensor, or None for one of the actor's constants."""
    section = "Policy" if "shared" in case else section  # both hold the same network
    if case.startswith("ppo") and "normalizer" in name:
        section = "Policy"  # both have seen the same observations
    values = _random(case, section, name.replace("observation_encoder.", "")).standard_normal(shape)
    if "normalization_steps" in name:
        return np.array(10)
    if "." not in name:
        return None
    if "running_variance" in name:
        values = 5 + 3 * np.abs(values)
    elif case == "ppo_extremes" and name.endswith("log_sigma"):
        values = np.array([[-17, -8, -2, 3]])
    elif case == "extremes" and name.endswith(("log_sigma.bias", "mu.bias")):
        values = np.array([-24, -16, -8, 4] if "sigma" in name else [11, 0, 0, 0])
    else:
        values = values * (0.2 if len(shape) == 1 else np.prod(shape[1:]) ** -0.5)
    return values.astype(np.float32)


def batch(case, update):
    """Columns as `sacnb.Batch.from_columns` takes them, and the noise."""
    (shapes, network) = CASES[case]
    random = _random(case, update)
    branches = shapes.get("branches", [])
    continuous = shapes.get("continuous", 0)
    columns = {}
    for moment in ("obs", "next_obs"):
        for index, shape in enumerate(shapes["observations"]):
            values = random.standard_normal((ROWS, *shape)) * (8 if "extremes" in case else 1)
            columns[f"{moment}/{index}"] = (
                values * (random.rand(ROWS, shape[0], 1) < 0.6) if len(shape) == 2 else values
            )
    columns["continuous_actions"] = random.uniform(-1, 1, (ROWS, continuous))
    columns["action_masks"] = random.rand(ROWS, sum(branches)) < 0.7
    columns |= {f"rewards/{name}": random.standard_normal(ROWS) for name in behavior(case)["reward_signals"]}
    columns |= {"dones": random.rand(ROWS) < 0.3, "masks": random.rand(ROWS) < 0.8}
    if "memory" in network:
        columns |= {name: random.standard_normal((ROWS, 8)) for name in ("memories", "critic_memories")}
    if case.startswith("ppo"):
        columns |= {f"returns/{name}": columns[f"rewards/{name}"] for name in behavior(case)["reward_signals"]}
        columns["advantages"] = random.standard_normal(ROWS)
        columns["log_probs"] = 0.3 * random.standard_normal((ROWS, continuous + len(branches))) - 1.1
    columns = {name: values.astype(np.float32) for name, values in columns.items()}
    columns["discrete_actions"] = (random.rand(ROWS, len(branches)) * branches).astype(np.int64)
    return columns, random.standard_normal((ROWS, continuous)).astype(np.float32)


def sampled(values):
    """Up to about 24 evenly spread entries of a tensor."""
    flat = np.asarray(values, np.float64).ravel()
    return flat[:: len(flat) // 24 + 1]

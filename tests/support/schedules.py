"""Agents that come, go and decide at random, as Unity would report them."""

import numpy as np
from mlagents_envs import base_env as api

SHAPES = [(3,), (2, 2)]
BRANCHES = (3, 2)
FIXED = api.DimensionProperty.NONE
VARIABLE = api.DimensionProperty.VARIABLE_SIZE
SENSORS = [
    api.ObservationSpec(SHAPES[0], (FIXED,), api.ObservationType.DEFAULT, "vector"),
    api.ObservationSpec(SHAPES[1], (VARIABLE, FIXED), api.ObservationType.DEFAULT, "entities"),
]
SPEC = api.BehaviorSpec(SENSORS, api.ActionSpec(2, BRANCHES))


def steps_of(ids, random, ended=False):
    count = len(ids)
    ids = np.array(ids, np.int32)
    obs = [random.standard_normal((count, *shape), np.float32) for shape in SHAPES]
    reward, group_reward = random.standard_normal((2, count), np.float32) * (random.random((2, count)) < 0.7)
    groups = ids % 4  # 0 is no group
    if ended:
        return api.TerminalSteps(obs, reward, random.random(count) < 0.3, ids, groups, group_reward)
    blocked = [random.random((count, size)) < [0, *[0.3] * (size - 1)] for size in BRANCHES]
    return api.DecisionSteps(obs, reward, ids, blocked, groups, group_reward)


def random_schedule(seed, steps):
    """Decisions and endings. An agent may end twice, end before it has decided, or start again under its old id."""
    random = np.random.default_rng(seed)
    alive = []
    next_id = 0
    arriving, deciding, ending = random.uniform([0.1, 0.2, 0.01], [1.5, 1.2, 0.25])
    for _ in range(steps):
        ended = [agent for agent in alive if random.random() < ending]
        alive = [agent for agent in alive if agent not in ended or random.random() < 0.3]
        ended += [agent for agent in ended if random.random() < 0.1]
        arrivals = random.poisson(arriving)
        alive += range(next_id, next_id + arrivals)
        next_id += arrivals
        asking = [agent for agent in alive if random.random() < deciding]
        yield steps_of(random.permutation(asking), random), steps_of(random.permutation(ended), random, ended=True)

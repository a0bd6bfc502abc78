"""What the collector keeps. in_mlagents/test_collector.py holds its trajectories to ML-Agents'."""

import sys

import numpy as np
import pytest
import torch
from schedules import steps_of

from sacnb.core.layers import RunningStatistics
from sacnb.unity.collector import Collector

RANDOM = np.random.default_rng(0)


def decide(collector, ids, step=0):
    """Each row holds its agent and its step."""
    decisions = steps_of(ids, RANDOM)
    trajectories = collector.finish(decisions)
    rows = np.column_stack([decisions.agent_id, np.full(len(ids), step)])
    collector.begin(decisions.agent_id, {"obs/0": rows}, np.empty((len(ids), 0)))
    return trajectories


def bytes_in(collector):
    return sum(values.nbytes for values in [collector._agents, *collector._pool.columns.values()])


def test_memory_follows_the_agents_that_are_alive_and_their_rows_stay_whole():
    collector = Collector(horizon=20)
    for step in range(10):
        decide(collector, range(1000), step)
    crowded = bytes_in(collector)
    collector.end(steps_of([agent for agent in range(1000) if agent % 500 != 7], RANDOM, ended=True))
    cut = [each for step in range(10, 21) for each in decide(collector, [507, 7], step)]
    assert bytes_in(collector) < crowded / 50
    assert [each.agent for each in cut] == [507, 7]
    for trajectory in cut:
        assert trajectory.columns["obs/0"].tolist() == [[trajectory.agent, step] for step in range(20)]


def test_new_ids_for_every_episode_take_no_more_memory():
    collector = Collector(horizon=64)
    sizes = []
    for episode in range(200):
        ids = range(10 * episode, 10 * episode + 10)
        for _ in range(3):
            decide(collector, ids)
        assert [each.length for each, _ in collector.end(steps_of(ids, RANDOM, ended=True))] == [3] * 10
        sizes.append(bytes_in(collector))
    assert sizes[-1] == sizes[1]


def test_it_keeps_no_python_object_for_an_agents_step():
    collector = Collector(horizon=1000)
    decide(collector, range(500))
    before = sys.getallocatedblocks()
    for _ in range(100):
        decide(collector, range(500))
    assert sys.getallocatedblocks() - before < 1000 < collector.steps


@pytest.mark.parametrize("observations", [0, 1, 2])
def test_normalizing_in_turn_is_observing_and_normalizing_each_span(observations):
    values = np.random.default_rng(0).normal(3, 10, (30, 4)).astype(np.float32)
    spans = [slice(0, 2), slice(2, 19), slice(19, 30)]
    ours = RunningStatistics(4)
    reference = RunningStatistics(4)
    normalized = ours.normalize_in_turn(values, spans, observations)
    for span in spans:
        for _ in range(observations):
            reference.observe(torch.from_numpy(values[span][:-1]))
        torch.testing.assert_close(torch.from_numpy(normalized[span]), reference(torch.from_numpy(values[span])))
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())

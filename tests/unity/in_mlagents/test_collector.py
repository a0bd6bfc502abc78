"""The collector, held to ML-Agents' `AgentProcessor` on random schedules of agents."""

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

from unittest import mock

import numpy as np
from mlagents.trainers.action_info import ActionInfo
from mlagents.trainers.agent_processor import AgentManager
from schedules import SPEC, random_schedule
from trainers import trainer_for

from sacnb.unity.collector import Team
from sacnb.unity.plugin.recording import as_columns


@pytest.fixture(scope="module", params=[None, {"memory_size": 4, "sequence_length": 2}], ids=["plain", "memory"])
def trainer(request, tmp_path_factory):
    settings = {"hyperparameters": {"batch_size": 8}, "network_settings": {"hidden_units": 4, "memory": request.param}}
    return trainer_for(SPEC, tmp_path_factory.mktemp("run"), trainer_type="sacnb_ppo", **settings)


@pytest.mark.parametrize("seed", range(12))
def test_the_collector_cuts_the_trajectories_of_mlagents(trainer, seed):
    policy = trainer.policy
    learner = trainer.learner
    horizon = [1, 2, 5, 1000][seed % 4]
    reporter = mock.Mock()
    policy.memory_dict.clear(), policy.previous_memory_dict.clear()
    stock = AgentManager(policy, "A", reporter, horizon, False)
    team = Team(horizon, policy.m_size)
    decided = ActionInfo.empty()
    finished = []
    answers_first = seed % 3 == 0
    for step, (decisions, terminals) in enumerate(random_schedule(seed, 60)):
        stock.add_experiences(decisions, terminals, 0, decided)
        learner.reseed(step)
        decided = policy.get_action(decisions)

        learner.reseed(step)
        team.receive({0: (decisions, terminals)})
        if answers_first:
            team.decide(learner, learner.act)
        finished += team.finish()
        if not answers_first:
            team.decide(learner, learner.act)
        team.begin()
        assert len(finished) == stock.trajectory_queue.qsize()

    ours = [trajectory for trajectory, _ in finished]
    episodes = [episode for _, episode in finished if episode]
    theirs = [stock.trajectory_queue.get_nowait() for _ in ours]
    assert episodes
    for own, expected in zip(ours, theirs, strict=True):
        np.testing.assert_equal(own._replace(agent=f"agent_0-{own.agent}"), as_columns(expected, learner))
    lengths = [call.args[1] for call in reporter.add_stat.call_args_list if call.args[0].endswith("Length")]
    assert [episode.steps - 1 for episode in episodes] == lengths
    with_group = [each.all_group_dones_reached for each in theirs if each.done_reached]
    assert [episode.ended_with_group for episode in episodes] == with_group

"""Trajectory processing and acting, against ML-Agents' own on the same trajectories."""

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import numpy as np
import torch
from mlagents.trainers.buffer import BufferKey, RewardSignalKeyPrefix, RewardSignalUtil
from mlagents.trainers.torch_entities.agent_action import AgentAction
from probing import all_rows
from trainers import copy_modules, play, stock_state, trainer_for

import sacnb
from sacnb.core.checkpoint import renumbered
from sacnb.lab.training import ball
from sacnb.unity.plugin.buffers import to_buffer

STREAMS = {"curiosity": {"gamma": 0.8, "strength": 0.5}, "extrinsic": {"gamma": 0.9, "strength": 2}}
MEMORY = {"memory": {"memory_size": 8, "sequence_length": 4}}


def twins(env, folder, network=(), hyperparameters=(), **behavior):
    """`ppo` and `sacnb_ppo` with the same weights."""
    behavior |= {
        "time_horizon": 10,
        "hyperparameters": {"batch_size": 16, "buffer_size": 10**6, "lambd": 0.7, **dict(hyperparameters)},
        "network_settings": {"hidden_units": 8, "normalize": True, **dict(network)},
    }
    spec = env.behavior_specs[ball.NAME]
    theirs, ours = (trainer_for(spec, folder, trainer_type=kind, **behavior) for kind in ("ppo", "sacnb_ppo"))
    ours.learner.load_state_dict(stock_state(theirs))
    copy_modules(theirs, ours)
    for trainer in (theirs, ours):
        for module in trainer.optimizer.reward_signals.values():
            module._has_updated_once = True
    return theirs, ours


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ({}, {}),
        ({"discrete": True}, {"reward_signals": STREAMS}),
        ({}, {"reward_signals": {"extrinsic": {}, "rnd": {"network_settings": {"normalize": True}}}}),
        ({}, {"hyperparameters": {"shared_critic": True, "optimizations": "baseline"}}),
        ({"agents": 1, "discrete": True}, {"network": MEMORY}),  # ML-Agents keeps one critic's memory for all agents
        ({}, {"reward_signals": STREAMS, "keeps_old_values": True}),
    ],
    ids=["plain", "streams", "normalized RND", "shared critic", "recurrent", "value clip"],
)
def test_ppo_fills_its_buffer_as_mlagents_does(tmp_path, monkeypatch, task, settings):
    monkeypatch.setattr(ball, "EPISODE_STEPS", 23)
    env = sacnb.BallBalance(**task)
    endings = set()
    if keeps_old_values := (settings := dict(settings)).pop("keeps_old_values", False):
        own_key = staticmethod(lambda name: (RewardSignalKeyPrefix.VALUE_ESTIMATES, name))
        monkeypatch.setattr(RewardSignalUtil, "value_estimates_key", own_key)
    theirs, ours = twins(env, tmp_path, **settings)
    assert ("old_values/extrinsic" in ours.learner.replay.shapes) == keeps_old_values
    assert ("native" in ours.learner.parts) == ("hyperparameters" not in settings)
    process = theirs._process_trajectory

    def watched(trajectory):
        endings.add((trajectory.done_reached, trajectory.interrupted))
        process(trajectory)
        if trajectory.interrupted:  # ML-Agents would carry this memory into the next episode
            theirs.optimizer.critic_memory_dict.clear()

    theirs._process_trajectory = watched
    play(ours, env, 250, listener=theirs)
    assert endings == {(False, False), (True, False), (True, True)}
    for key, values in to_buffer(all_rows(ours.learner.replay), ours.learner.workload).items():
        if np.size(values):
            np.testing.assert_allclose(
                values, np.array(theirs.update_buffer[key]), atol=2e-5, rtol=1e-4, err_msg=str(key)
            )
    torch.testing.assert_close(ours.policy.get_weights(), theirs.policy.get_weights(), rtol=1e-5, atol=1e-5)
    for name, totals in theirs.collected_rewards.items():
        assert {agent: ours.collected_rewards[name][agent] for agent in totals} == pytest.approx(dict(totals), abs=1e-4)

    advantages = np.array(theirs.update_buffer[BufferKey.ADVANTAGES], np.float32)
    ours.recording.recorder.workload = ours.learner.workload.resized(buffer_size=len(advantages) - 1)
    assert ours.recording.recorder.take_updates() == 3 * (len(advantages) // 16)
    normalized = (advantages - advantages.mean()) / advantages.std()
    np.testing.assert_allclose(all_rows(ours.learner.replay)["advantages"], normalized, atol=1e-4)


@pytest.mark.parametrize("discrete", [False, True])
def test_ppo_acts_with_the_log_probabilities_and_entropy_of_mlagents(tmp_path, discrete):
    env = sacnb.BallBalance(discrete)
    theirs, ours = twins(env, tmp_path)
    decisions, _ = env.get_steps(ball.NAME)
    outputs = ours.policy.evaluate(decisions, [])
    action = outputs["action"]
    log_probs = outputs["log_probs"]
    taken = AgentAction(torch.tensor(action.continuous), list(torch.tensor(action.discrete).T))
    with torch.no_grad():
        masks = theirs.policy._extract_masks(decisions)
        expected = theirs.policy.actor.get_stats([torch.tensor(decisions.obs[0])], taken, masks)
    np.testing.assert_allclose(
        np.hstack([log_probs.continuous, log_probs.discrete]), expected["log_probs"].flatten(), atol=1e-5
    )
    np.testing.assert_allclose(outputs["entropy"], expected["entropy"], atol=1e-5)
    for_unity = taken._replace(discrete_list=None).to_action_tuple(clip=True)
    np.testing.assert_allclose(outputs["env_action"].continuous, for_unity.continuous, atol=1e-6)


@pytest.mark.windows
@pytest.mark.parametrize("shared_critic", [False, True])
def test_ppo_trains_exports_and_is_resumed_by_mlagents(tmp_path, shared_critic):
    env = sacnb.BallBalance()
    folder = tmp_path / ball.NAME
    hyperparameters = {"batch_size": 32, "buffer_size": 128, "shared_critic": shared_critic}
    behavior = {"hyperparameters": hyperparameters, "time_horizon": 8, "reward_signals": {"extrinsic": {}, "rnd": {}}}
    ours = trainer_for(env.behavior_specs[ball.NAME], folder, trainer_type="sacnb_ppo", **behavior)
    play(ours, env, 45)
    ours.save_model()
    assert ours.learner.groups[0].steps[0] >= 24
    assert (tmp_path / f"{ball.NAME}.onnx").stat().st_size > 1000
    theirs = trainer_for(env.behavior_specs[ball.NAME], folder, load=True, trainer_type="ppo", **behavior)
    resumed = stock_state(theirs)
    saved = ours.learner.state_dict()
    adam = "Optimizer:value_optimizer"
    resumed[adam] = renumbered(resumed[adam], len(saved[adam]["param_groups"][0]["params"]))
    for state in (resumed, saved):
        state[adam].pop("param_groups")
        for section in state.values():  # ML-Agents has dropped these constants since 1.1.0
            section.pop("act_size_vector_deprecated", None)
            section.pop("is_continuous_int_deprecated", None)
    torch.testing.assert_close(resumed, saved, rtol=0, atol=0, check_dtype=False)

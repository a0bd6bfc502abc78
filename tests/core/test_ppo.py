"""What is PPO's own: epochs, actions, its extreme states, and the toggles that mean something else for it."""

import numpy as np
import pytest
import torch
from probing import operators, threads_by_phase
from tasks import SOLVED_RETURN

import sacnb
from sacnb.core.check import check, record_reference
from sacnb.core.ppo import algorithm, losses
from sacnb.core.rows import synthetic_rows
from sacnb.lab.training import ball

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def ppo(tiny):
    return tiny.resized(trainer_type="ppo", buffer_size=70, replay_size=0)


@pytest.mark.parametrize("variant", ["baseline", "fast"])
@pytest.mark.parametrize("memory", [{}, {"memory_size": 4, "sequence_length": 2}])
def test_an_epoch_takes_no_row_twice_and_the_next_is_shuffled_anew(ppo, variant, memory):
    learner = sacnb.build(ppo.resized(**memory), variant)
    first, second = (torch.cat([learner.sample().advantages for _ in range(70 // 16)]).tolist() for _ in range(2))
    assert len(set(first)) == len(set(second)) == 64
    assert first != second
    assert len({*first, *second}) <= 70


def test_the_schedules_follow_the_global_step(ppo):
    learner = sacnb.build(ppo.resized(max_steps=100, learning_rate_schedule="linear"), "fast")
    learner.global_step = 50
    expected = {"Policy/Learning Rate": 1.5e-4, "Policy/Epsilon": 0.15, "Policy/Beta": 0.002505}
    statistics = learner.step()
    assert {name: statistics.pop(name) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert list(statistics) == ["Losses/Policy Loss", "Losses/Value Loss"]


@pytest.mark.parametrize("variant", ["baseline", "fast", "lean_acting"])
def test_acting_gives_the_log_probabilities_that_the_update_computes(ppo, variant):
    learner = sacnb.build(ppo, variant)
    rows = synthetic_rows(ppo, 500, np.random.default_rng(0))
    state = learner.state_dict()
    state["Policy"]["action_model._continuous_distribution.log_sigma"] += 1
    learner.load_state_dict(state)
    action = learner.act([rows["obs/0"]], rows["action_masks"])
    assert np.abs(action.sampled).max() > 3
    assert np.array_equal(action.continuous, action.sampled.clip(-3, 3) / 3)
    rows |= {"continuous_actions": action.sampled, "discrete_actions": action.discrete, "log_probs": action.log_probs}
    every_ratio_is_one = abs(rows["advantages"].mean())
    assert learner.update(sacnb.Batch.from_columns(rows))["Losses/Policy Loss"] == pytest.approx(
        every_ratio_is_one, abs=1e-5
    )


def _unclipped(**inputs):
    return losses.ppo_losses(**inputs | {"epsilon": 100.0})


def _unpadded(log_probs, entropy, values, returns, batch, epsilon):
    batch.masks = torch.ones_like(batch.masks)
    return losses.ppo_losses(log_probs, entropy, values, returns, batch, epsilon)


def _no_entropy(**inputs):
    right = losses.ppo_losses(**inputs)
    return right._replace(entropy=right.entropy.detach())


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(algorithm, "ppo_losses", wrong) for wrong in (_unclipped, _unpadded, _no_entropy)] + [(losses, "EPSILON", 1e-9)],
)
@pytest.mark.parametrize("actions", [{"branches": []}, {"continuous": 0}])
def test_the_check_sees_a_wrong_loss(ppo, monkeypatch, module, name, value, actions):
    workload = ppo.resized(beta=1e-4, **actions)
    reference = record_reference(sacnb.build(workload))
    monkeypatch.setattr(module, name, value)
    assert "differ" in check(sacnb.build(workload), reference).problem


@pytest.mark.parametrize("variant", ["baseline", "native"])
def test_the_value_clip_holds_a_value_that_has_moved_far_enough(ppo, variant):
    learner = sacnb.build(ppo.resized(value_clip=True), variant)
    batch = learner.sample()
    before = learner.state_dict()["Optimizer:critic"]
    batch.others["old_values/extrinsic"][:] = -10
    batch.returns["extrinsic"][:] = 10
    assert learner.update(batch)["Losses/Value Loss"] == pytest.approx((20 - 0.2) ** 2)
    torch.testing.assert_close(learner.state_dict()["Optimizer:critic"], before, rtol=0, atol=0)
    assert learner.workload.settings().keys() - ppo.settings().keys() == {"value_clip"}


def test_the_actor_runs_beside_the_critic(ppo):
    assert list(sacnb.build(ppo, "jit_trace").graphs()) == ["policy", "V"]
    assert sacnb.build(ppo, "jit_script+fork").graphs()["policy and V"].count("= prim::fork") == 2
    forward = threads_by_phase(sacnb.build(ppo, "forward_threads"))
    assert forward["policy forward"] != forward["V forward"]
    assert len(threads_by_phase(sacnb.build(ppo, "branch_threads"))["backward + step"]) == 2
    assert len(threads_by_phase(sacnb.build(ppo, "lanes=2"))["fused passes"]) == 2


def test_a_shared_critic_can_run_its_body_once(ppo):
    shared = ppo.resized(shared_critic=True)
    assert operators(shared, "no_wasted_passes")["addmm"] == operators(shared, "baseline")["addmm"] - ppo.num_layers


@pytest.mark.parametrize(
    ("variant", "changes", "reason"),
    [
        ("backward_threads", {}, "one backward pass"),
        ("batched_soft_update", {}, "no target network"),
        ("no_wasted_gradients", {}, "throws no gradient away"),
        ("no_wasted_passes", {}, "repeats no pass"),
        ("jit_script=q", {}, "no Q networks"),
        ("jit_trace=policy+fork", {}, "has to cover all networks"),
        ("no_wasted_passes+forward_threads", {"shared_critic": True}, "only one pass"),
    ],
)
def test_a_toggle_with_nothing_to_do_says_so(ppo, variant, changes, reason):
    assert reason in sacnb.why_not(ppo.resized(**changes), variant)


def test_fast_lists_no_idle_part(ppo):
    assert sacnb.build(ppo, "fast+products").parts == ("tensor_replay", "shared_normalizer", "native", "products")


@pytest.mark.slow
def test_a_users_optimization_runs_on_ppo_in_a_worker(ppo, catalogue):
    def descend(objectives, clock):
        for objective in objectives:
            objective.clear_gradients()
            objective.loss.backward()
            objective.step()

    sacnb.optimization("Mine.", name="mine")(lambda plan: plan.replace(descend=descend, soft_update=print))
    result = sacnb.bench(ppo, ["mine+jit_script+fork"], rounds=3, seconds=0.01, reuse_workers=True)
    assert result.ranking()
    assert "soft_update is never called" in str(result)
    assert "the actor and the critic" in str(result)
    assert result.description.startswith("tiny with PPO")
    assert b"PPO" in sacnb.plot_overview(result).encoded("svg")


def test_fast_learns_to_balance():
    training = sacnb.train(sacnb.BallBalance(), ball.ball_workload("ppo"))
    assert training.episodes[0][2] < 5
    assert training.recent_return() >= SOLVED_RETURN

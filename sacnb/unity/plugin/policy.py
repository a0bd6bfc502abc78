"""Act with a sacnb learner behind ML-Agents' policy interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents_envs.base_env import ActionTuple, DecisionSteps
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.aliases import Array, Arrays, NamedValues
from sacnb.core.checkpoint import live_sections, second_name
from sacnb.core.learner import Action, Learner
from sacnb.core.threads import threads_restored

from ..collector import allowed_choices, stores_log_probs

ACTING = "SacnbPolicy.evaluate"  # timer name


def tensors_on(device: torch.device) -> AbstractContextManager:
    """Create tensors on `device` within the block. That slows every operator, so it is skipped where it is needless."""
    return nullcontext() if torch.empty(0).device.type == device.type else device


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Create tensors on ML-Agents' device within the block, and restore torch's thread count afterwards.

    ML-Agents relies on torch's default device, which is wrong after `--torch-device cpu` and on trainer threads.
    """
    with threads_restored(), tensors_on(default_device()):
        yield


class SacnbPolicy(TorchPolicy):
    """A policy that acts through its learner, if it has one. The learner then has the current weights.

    A policy that is not being trained, such as a self-play opponent, gets a separate learner for acting.
    """

    learner: Learner | None = None
    stand_in: Learner | None = None  # acts while the learner updates on a thread
    _has_asked_for_learner = False
    _uncounted_steps = 0
    new_learner: Callable[[], Learner | None]
    before_acting: Callable[[Arrays], None]  # the trainer's check of the observations; may raise

    def increment_step(self, n_steps: int) -> None:
        """Count steps in an int. ML-Agents' step tensor is too slow to update for every trajectory."""
        self._uncounted_steps += n_steps

    def get_current_step(self) -> int:
        """Add the pending steps to ML-Agents' step tensor, and return the total."""
        steps = self._uncounted_steps
        self._uncounted_steps = 0
        self.global_step.increment(steps)
        return super().get_current_step()

    def find_learner(self) -> Learner | None:
        """Return the learner, or None. A policy without one tries once to create a learner for acting."""
        if self.learner is None and not self._has_asked_for_learner:
            self.learner = self.new_learner()
            self._has_asked_for_learner = True
            self.adopt_actor()
        return self.learner

    def evaluate(self, decision_requests: DecisionSteps, global_agent_ids: list[str]) -> NamedValues:
        """Return actions in ML-Agents' format, for the stock loop or a policy without a learner."""
        if (learner := self.find_learner()) is None:
            self.before_acting(decision_requests.obs)
            with preserve_torch_state():
                return super().evaluate(decision_requests, global_agent_ids)
        with hierarchical_timer(ACTING):
            memories = self.retrieve_memories(global_agent_ids) if self.use_recurrent else None
            action = self._act(decision_requests.obs, allowed_choices(learner.workload, decision_requests), memories)
            log_probs = action.log_probs if stores_log_probs(learner) else action.sampled  # else nothing reads them
            return {
                "action": ActionTuple(action.sampled, action.discrete),
                "env_action": ActionTuple(action.continuous, action.discrete),
                "log_probs": LogProbsTuple(*np.hsplit(log_probs, [learner.workload.continuous])),
                "entropy": action.entropy,
                "memory_out": action.memories if self.use_recurrent else None,
            }

    def decide(self, obs: Arrays, allowed: Array, memories: Array) -> Action:
        """Return actions for sacnb's loop; raise if a continuous action is NaN."""
        with hierarchical_timer(ACTING):
            action = self._act(obs, allowed, memories)
            self.check_nan_action(action)
            return action

    def _act(self, obs: Arrays, allowed: Array, memories: Array | None) -> Action:
        learner = self.stand_in or self.learner
        assert learner
        self.before_acting(obs)
        with threads_restored():
            return learner.act(obs, allowed, memories, deterministic=self.network_settings.deterministic)

    def _twins(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return (ML-Agents' tensor, the learner's tensor) for each of the actor's tensors."""
        stock_state = self.actor.state_dict()
        learner_state = live_sections(self.learner.state)["Policy"] if self.learner else {}
        return [(stock_state[name], tensor.detach()) for name, tensor in learner_state.items()]

    def refresh_actor(self) -> None:
        """Copy the learner's weights into ML-Agents' actor."""
        for stock_tensor, learner_tensor in self._twins():
            stock_tensor.copy_(learner_tensor)

    def adopt_actor(self) -> None:
        """Copy the weights of ML-Agents' actor into the learner."""
        for stock_tensor, learner_tensor in self._twins():
            learner_tensor.copy_(stock_tensor)

    def get_weights(self) -> Any:
        if self.stand_in:  # the learner is half updated, and cloning may be using ML-Agents' actor
            acting = live_sections(self.stand_in.state)["Policy"]
            whole = acting | {second_name(name): tensor for name, tensor in acting.items()}
            return {name: whole.get(name, own).detach().clone() for name, own in self.actor.state_dict().items()}
        self.refresh_actor()
        return super().get_weights()

    def load_weights(self, values: Any) -> None:
        super().load_weights(values)
        self.adopt_actor()

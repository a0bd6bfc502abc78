"""A third algorithm, written as a user would write one: REINFORCE for continuous actions."""

import numpy as np
from torch import Tensor, nn

import sacnb
from sacnb.core.algorithm import Algorithm
from sacnb.core.description import Work
from sacnb.core.networks import POLICY, Actor, Networks, PlainGaussian, gaussian_log_density
from sacnb.core.recorder import Recorder
from sacnb.core.settings import Setting
from sacnb.core.storage import InEpochs


class ReinforceDescription(sacnb.Description):
    name = "reinforce"
    settings = {"discount": Setting(float, 0, 1)}
    defaults = {"discount": 0.95}
    forward_phases = ("policy forward",)

    def load(self):
        return Reinforce()

    def columns(self, workload):
        return {"reward_to_go": ()}

    def statistics(self, workload):
        return {"Losses/Policy Loss": True}

    def work(self, workload):
        return Work(networks=1)

    def horizon(self, workload):
        return 10**6  # whole episodes


class OnlyAnActor(Networks):
    def __init__(self, workload, shared_normalizer):
        super().__init__(workload, shared_normalizer)
        self.actor = Actor(workload, not shared_normalizer, PlainGaussian)

    def trained(self):
        return {"policy": list(self.actor.parameters())}

    def sections(self):
        return {POLICY: {"": self.actor}}


class Means(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.body = actor.body
        self.mean = actor.continuous[0].mean

    def forward(self, obs: list[Tensor], nothing: Tensor) -> Tensor:
        hidden, _ = self.body(self.body.encode(obs), nothing, nothing)
        return self.mean(hidden)


class EpisodeRecorder(Recorder):
    collected = 0

    def store(self, columns, recorded):
        if not self.collected:
            self.replay.clear()
        to_go = columns["rewards/extrinsic"].copy()
        for episode in recorded:
            for row in reversed(range(episode.rows.start, episode.rows.stop - 1)):
                to_go[row] += self.workload.setting("discount") * to_go[row + 1]
        self.replay.add(columns | {"reward_to_go": to_go})
        self.collected += len(to_go)

    def take_updates(self):
        if self.collected < self.workload.buffer_size:
            return 0
        updates = self.collected // self.workload.rows
        self.collected = 0
        return updates


class Reinforce(Algorithm):
    recorder = EpisodeRecorder
    sampler = InEpochs

    def networks(self, workload, shared_normalizer):
        return OnlyAnActor(workload, shared_normalizer)

    def for_environment(self, sampled):
        return np.clip(sampled, -1, 1)

    def update(self, workload, networks, executor):
        example = executor.example()
        means = executor.wrap("policy", Means(networks.actor), "policy", (example.obs, example.action_masks))

        def update(batch, noise, rates):
            with executor.phase("policy forward"):
                offsets = batch.continuous_actions - means(batch.obs, batch.action_masks)
            with executor.phase("losses"):
                log_probs = gaussian_log_density(offsets, networks.actor.continuous[0].log_sigma.exp(), 0).sum(dim=1)
                to_go = batch.others["reward_to_go"]
                loss = -(log_probs * (to_go - to_go.mean()) / (to_go.std() + 1e-6)).mean()
            executor.descend(rates[0], policy=[loss])
            return [loss]

        return update

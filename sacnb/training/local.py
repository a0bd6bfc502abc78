"""Environments in this process, served as players are."""

from collections.abc import Sequence

from mlagents_envs.base_env import BaseEnv

from sacnb.link.players import Answers, Messages


def messages_of(envs: Sequence[BaseEnv]) -> Messages:
    return {number: {name: env.get_steps(name) for name in env.behavior_specs} for number, env in enumerate(envs)}


class LocalPlayers:
    """Each steps while it is waited for, so nothing overlaps."""

    def __init__(self, envs: Sequence[BaseEnv]) -> None:
        self.envs = envs

    def answer(self, answers: Answers) -> None:
        for number, actions in answers.items():
            for name, own in actions.items():
                self.envs[number].set_actions(name, own)

    def wait(self) -> list[int]:
        for env in self.envs:
            env.step()
        return list(range(len(self.envs)))

    def listen(self, numbers: Sequence[int]) -> Messages:
        return messages_of(self.envs)

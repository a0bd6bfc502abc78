"""What the rest of sacnb needs to know of an algorithm's networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from sacnb.errors import InputError
from sacnb.nets.actor import Actor
from sacnb.nets.body import Critic
from sacnb.nets.layers import Normalizer
from sacnb.workloads.workload import Workload

POLICY = "Policy"  # the actor's section of a checkpoint


class Passes(NamedTuple):
    """Passes that share their arguments and do not depend on each other, so that they can be forked.

    They are SAC's Q passes, and PPO's actor and critic. Each has `needs_grad`, takes a list of inputs and three
    tensors, and returns a list of tensors. The inputs are the outputs of the encoders, or else the observations.
    """

    passes: Sequence[nn.Module]
    encoders: Sequence[nn.Module] = ()


class Networks(nn.Module, ABC):
    """With a shared normalizer the networks have none, and expect observations that went through `shared`."""

    actor: Actor
    value: Critic

    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__()
        self.shared = Normalizer(workload, shared_normalizer)
        self._shares_normalizer = shared_normalizer

    @property
    def normalizer(self) -> Normalizer:
        """The one that holds the true statistics."""
        return self.shared if self._shares_normalizer else self.actor.body.normalizer

    @property
    def critics(self) -> list[Critic]:
        return [child for child in self.children() if isinstance(child, Critic)]

    @abstractmethod
    def trained(self) -> dict[str, list[Tensor]]:
        """The parameters of each Adam, by its name."""

    def followers(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each target network, and the one that it moves towards after every step."""
        return []

    @abstractmethod
    def sections(self) -> dict[str, dict[str, nn.Module]]:
        """The networks in each section of ML-Agents' checkpoint, by the prefix of their names."""

    def require_whole_sections(self) -> None:
        """A network that no section holds would be lost in a checkpoint, and fail the check for no visible reason."""
        saved = [network for section in self.sections().values() for network in section.values()]
        weights = set(nn.ModuleList(saved).parameters())
        for name, network in self.named_children():
            if not weights.issuperset(network.parameters()):
                raise InputError(f"the network {name} is in none of the sections() of {type(self).__name__}")

    def own_sections(self) -> dict[str, dict[str, Tensor]]:
        """Trained tensors that ML-Agents does not save."""
        return {}

    def stock_passes(self, workload: Workload) -> Passes:
        """As ML-Agents runs them."""
        return Passes([])

    def fewest_passes(self, workload: Workload) -> Passes:
        """The same outputs, with no work done twice."""
        return self.stock_passes(workload)

"""An optimization that changes the maths on purpose: matrix products in bfloat16."""

import torch
from torch import Tensor, nn

from sacnb.core.networks import Networks
from sacnb.core.plan import Plan
from sacnb.core.workload import Workload

from .catalogue import Chosen, optimization


class BfloatLinear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        product = nn.functional.linear(values.to(torch.bfloat16), self.weight.to(torch.bfloat16))
        return product.float() + self.bias


class BfloatConvolution(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        assert self.bias is not None
        product = self._conv_forward(images.to(torch.bfloat16), self.weight.to(torch.bfloat16), None)
        return product.float() + self.bias[:, None, None]


def multiply_in_bfloat16(networks: Networks) -> None:
    """Change the class of each dense and convolutional layer, so that the layer keeps its parameters."""
    for module in networks.modules():
        module.__class__ = {nn.Linear: BfloatLinear, nn.Conv2d: BfloatConvolution}.get(type(module), type(module))


def _needs_float32(workload: Workload, chosen: Chosen) -> str | None:
    return "it keeps its weights in float32, not float64" if chosen.get("dtype") == "float64" else None


@optimization(
    "Matrix products in bfloat16. It changes the maths.",
    family="Changes the maths",
    exact=False,
    uses="edits",
    unsuited=_needs_float32,
)
def bfloat16(plan: Plan) -> Plan:
    return plan.replace(edits=(*plan.edits, multiply_in_bfloat16))

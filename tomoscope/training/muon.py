"""The Muon optimiser (Jordan et al., 2024): Nesterov momentum, orthogonalised for each weight matrix."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.93
_WEIGHT_DECAY = 0.05
_UPDATE_RMS = 0.2  # matches AdamW's updates at the same learning rate


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Map the singular values of `matrix` to approximately 1, by five quintic Newton-Schulz iterations."""
    is_wide = matrix.shape[0] <= matrix.shape[1]
    estimate = matrix if is_wide else matrix.T
    estimate = estimate / (estimate.norm() + 1e-12)
    for _ in range(5):
        gram = estimate @ estimate.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        estimate = torch.addmm(estimate, polynomial, estimate, beta=3.4445)
    return estimate if is_wide else estimate.T


class Muon(torch.optim.Optimizer):
    """Convolution kernels are flattened to (outputs, inputs x taps). Vectors take an RMS-normalised step."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if "momentum" not in (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            direction = weight.grad.lerp(momentum, _MOMENTUM)
            if weight.ndim == 1:
                update = direction / (direction.square().mean().sqrt() + 1e-12)
            else:
                matrix = direction.flatten(1)
                update = _orthogonalise_matrix(matrix).reshape(weight.shape) * max(matrix.shape) ** 0.5
            weight.mul_(1 - _WEIGHT_DECAY * group["lr"]).add_(update, alpha=-_UPDATE_RMS * group["lr"])

"""Muon (Jordan et al., 2024): momentum whose update is made orthogonal, for convolution kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """PyTorch's own takes matrices only and works in bfloat16, which most CPUs emulate slowly."""

    def __init__(self, kernels: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels, kept = group["params"], 1 - group["lr"] * group["weight_decay"]
            for kernel in kernels:
                if "velocity" not in (state := self.state[kernel]):
                    state["velocity"] = torch.zeros_like(kernel)
                velocity = state["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
                update = _orthogonalize(kernel.grad.lerp(velocity, group["momentum"]).flatten(1))
                kernel.mul_(kept).addcmul_(update.view_as(kernel), group["lr"], value=-1)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1 by five Newton-Schulz steps."""
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x

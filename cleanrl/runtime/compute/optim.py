"""Gradient steps written as tensor operations, so that a loss, its gradient and the step compile into one graph."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Adam:
    """Kingma and Ba (2015), with the results of torch.optim.Adam."""

    def __init__(
        self, params: Iterable[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self.params = [param for param in params if param.requires_grad]
        self.betas, self.eps = betas, eps
        # Tensors, since a Python number would be frozen into a compiled graph.
        self.lr = torch.tensor(float(lr), device=self.params[0].device)
        # An integer: torch.compile takes a 0-d float64 tensor for a Python number, and drops changes to it.
        self.steps = torch.zeros((), dtype=torch.int64, device=self.lr.device)
        self.means = [torch.zeros_like(param) for param in self.params]
        self.squares = [torch.zeros_like(param) for param in self.params]
        self.can_fuse = all(param.is_cpu and param.is_contiguous() for param in self.params)

    @torch.no_grad()
    def apply(self, grads: Sequence[Tensor]) -> None:
        if self.can_fuse and not torch.compiler.is_compiling():
            self.apply_in_one_call(grads)
            return
        beta1, beta2 = self.betas
        steps = self.steps.add_(1).double()
        mean_correction, square_correction = 1 - power(beta1, steps), (1 - power(beta2, steps)).sqrt()
        # θ -= lr · m̂ / (√v̂ + ε), with both bias corrections moved into two scalars
        step_size = (self.lr * square_correction / mean_correction).float()
        eps = (self.eps * square_correction).float()
        for param, grad, mean, square in zip(self.params, grads, self.means, self.squares, strict=True):
            mean.lerp_(grad, 1 - beta1)
            square.lerp_(grad * grad, 1 - beta2)
            param.addcdiv_(mean * step_size, square.sqrt().add_(eps), value=-1)

    def apply_in_one_call(self, grads: Sequence[Tensor]) -> None:
        """The kernel of torch.optim.Adam(fused=True). Run eagerly, the loop above is a third of a small update."""
        steps = [self.steps.add_(1).float()] * len(grads)
        grads = [grad.contiguous() for grad in grads]
        tensors: list[list[Tensor]] = [self.params, grads, self.means, self.squares, [], steps]
        beta1, beta2 = self.betas
        torch._fused_adam_(
            *tensors,
            lr=self.lr.item(),
            beta1=beta1,
            beta2=beta2,
            eps=self.eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Any]:
        """The learning rate is left out: it comes from the flags, which may change on resume."""
        return {"steps": self.steps, "means": self.means, "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps.copy_(state["steps"])
        for own, saved in zip(self.means + self.squares, state["means"] + state["squares"], strict=True):
            own.copy_(saved)


def power(base: float, exponent: Tensor) -> Tensor:
    """The compiler computes an exp once, but would repeat a pow inside the loop over the weights."""
    return (exponent * (math.log(base) if base else -math.inf)).exp()


class RMSprop:
    """Tieleman and Hinton (2012), with the results of torch.optim.RMSprop."""

    def __init__(self, params: Iterable[Tensor], lr: float, alpha: float = 0.99, eps: float = 1e-8) -> None:
        self.params = [param for param in params if param.requires_grad]
        self.alpha, self.eps = alpha, eps
        self.lr = torch.tensor(float(lr), device=self.params[0].device)
        self.squares = [torch.zeros_like(param) for param in self.params]

    @torch.no_grad()
    def apply(self, grads: Sequence[Tensor]) -> None:
        for param, grad, square in zip(self.params, grads, self.squares, strict=True):
            square.lerp_(grad * grad, 1 - self.alpha)
            param.addcdiv_(grad * self.lr, square.sqrt().add_(self.eps), value=-1)

    def state_dict(self) -> dict[str, Any]:
        return {"squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self.squares, state["squares"], strict=True):
            own.copy_(saved)


AnyOptimizer = Adam | RMSprop | torch.optim.Optimizer


def gradient_step(
    optimizer: AnyOptimizer,
    loss: Tensor,
    max_grad_norm: float | None = None,
    combine: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None,
) -> None:
    """Lower `loss` by one step on the optimiser's own parameters. No gradient reaches any other tensor.

    `combine` turns this process's gradients into those of all processes, before they are clipped.
    """
    if isinstance(optimizer, (Adam, RMSprop)):
        params = optimizer.params
    elif torch.compiler.is_compiling():
        raise NotImplementedError("optimisers from torch.optim do not compile into one graph")
    else:
        params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]

    grads = torch.autograd.grad(loss, params, materialize_grads=True)
    if combine is not None:
        grads = tuple(combine(grads))
    if max_grad_norm is not None:
        norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(grad) for grad in grads]))
        scale = (max_grad_norm / (norm + 1e-6)).clamp(max=1)
        grads = tuple(grad * scale for grad in grads)

    if isinstance(optimizer, (Adam, RMSprop)):
        optimizer.apply(grads)
    else:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.contiguous()
        optimizer.step()


def set_learning_rate(optimizer: AnyOptimizer, learning_rate: float) -> None:
    if isinstance(optimizer, (Adam, RMSprop)):
        optimizer.lr.fill_(learning_rate)
    else:
        for group in optimizer.param_groups:
            group["lr"] = float(learning_rate)

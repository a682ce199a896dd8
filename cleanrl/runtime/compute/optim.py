"""Gradient steps written as tensor operations, so that a loss, its gradient and the step compile into one graph.

`Adam`, `RAdam` and `RMSprop` are torch.optim optimisers, and keep their `state` in the same form.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from cleanrl.runtime.migrations import migrated_optimizer


class ParamGroup(dict[str, Any]):
    """A parameter group that tells its stepper of each change, such as a scheduler's."""

    stepper: "Stepper"

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if hasattr(self, "stepper"):
            self.stepper.change(name, value)

    def update(self, *others: Any, **settings: Any) -> None:
        for name, value in dict(*others, **settings).items():
            self[name] = value


class Stepper:
    """One group's arithmetic. A Python number would be frozen into a graph, so its coefficients are tensors."""

    averages: tuple[str, str]  # torch.optim's names for `means` and `squares`

    def __init__(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        self.params, self.settings = params, settings
        device = params[0].device if params else None
        self.lr = torch.tensor(float(settings.pop("lr")), device=device)
        self.coefficients = torch.tensor(self.derive_coefficients(), device=device)

    def derive_coefficients(self) -> list[float]:
        """What `move` needs of the settings. It also notes which terms are in use."""
        raise NotImplementedError

    def move(
        self, params: list[Tensor], grads: list[Any], means: list[Tensor], squares: list[Tensor], counts: list[Tensor]
    ) -> None:
        raise NotImplementedError

    def change(self, name: str, value: Any) -> None:
        if name == "lr":
            self.lr.fill_(value)
        elif name == "params":
            self.params = value
        elif name in self.settings and value != self.settings[name]:
            self.settings[name] = value
            self.coefficients.copy_(torch.tensor(self.derive_coefficients()))

    def first_state(self, param: Tensor) -> dict[str, Tensor]:
        averages = {name: torch.zeros_like(param) for name in self.averages}
        return {"step": torch.zeros((), device=param.device), **averages}

    def step(self, state: dict[Tensor, Any]) -> None:
        params = [param for param in self.params if param.grad is not None]
        for param in params:
            if not state.get(param):
                state[param] = self.first_state(param)
        if params:
            states = [state[param] for param in params]
            means, squares, counts = ([own[name] for own in states] for name in (*self.averages, "step"))
            self.move(params, [param.grad for param in params], means, squares, counts)


def count_step(counts: list[Tensor]) -> Tensor:
    """Each parameter has a count of its own, since a frozen one takes no step."""
    return torch.stack([count.add_(1) for count in counts]).double()


def adam_coefficients(settings: dict[str, Any]) -> list[float]:
    logs = [math.log(beta) if beta else -math.inf for beta in settings["betas"]]
    return [*(1.0 - beta for beta in settings["betas"]), *logs, settings["eps"]]


class AdamStepper(Stepper):
    averages = ("exp_avg", "exp_avg_sq")

    def derive_coefficients(self) -> list[float]:
        decay = self.settings["weight_decay"]
        self.decays_weights = decay != 0 and self.settings["decoupled_weight_decay"]
        self.decays_gradient = decay != 0 and not self.decays_weights
        return [*adam_coefficients(self.settings), decay]

    def move(
        self, params: list[Tensor], grads: list[Any], means: list[Tensor], squares: list[Tensor], counts: list[Tensor]
    ) -> None:
        if not torch.compiler.is_compiling() and all(map(Tensor.is_contiguous, params)):
            settings: dict[str, Any] = dict(self.settings, lr=self.lr, fused=True, amsgrad=False, maximize=False)
            settings["beta1"], settings["beta2"] = settings.pop("betas")
            adam(params, [grad.contiguous() for grad in grads], means, squares, [], counts, **settings)
            return
        mean_rate, square_rate, log_beta1, log_beta2, eps, decay = self.coefficients.unbind()
        # βᵗ through exp, which the compiler computes once. It would repeat a pow inside the loop over the weights.
        steps = count_step(counts)
        mean_correction, square_correction = 1 - (steps * log_beta1).exp(), (1 - (steps * log_beta2).exp()).sqrt()
        # θ -= lr · m̂ / (√v̂ + ε), with both bias corrections moved into two scalars
        step_size, eps = (self.lr * square_correction / mean_correction).float(), (eps * square_correction).float()
        for index, (param, grad, mean, square) in enumerate(zip(params, grads, means, squares, strict=True)):
            if self.decays_gradient:
                grad = grad + decay * param
            if self.decays_weights:
                param.mul_(1 - self.lr * decay)
            mean.add_(mean_rate * (grad - mean))
            square.add_(square_rate * (grad * grad - square))
            param.sub_(mean * step_size[index] / (square.sqrt() + eps[index]))


class RAdamStepper(Stepper):
    averages = ("exp_avg", "exp_avg_sq")

    def derive_coefficients(self) -> list[float]:
        return adam_coefficients(self.settings)

    def move(
        self, params: list[Tensor], grads: list[Any], means: list[Tensor], squares: list[Tensor], counts: list[Tensor]
    ) -> None:
        mean_rate, square_rate, log_beta1, log_beta2, eps = self.coefficients.unbind()
        steps = count_step(counts)
        mean_correction, square_correction = 1 - (steps * log_beta1).exp(), 1 - (steps * log_beta2).exp()
        # ρ: how many gradients the average of squares is worth by now, and in the end
        limit = 2 / (1 - log_beta2.double().exp()) - 1
        rho = limit - 2 * steps * (1 - square_correction) / square_correction
        rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()
        # θ -= lr · m̂ · (r √(1 - β₂ᵗ) / (√v + ε)), where the bracket is 1 until ρ passes 5
        step_size = self.lr / mean_correction
        adaptive = torch.where(rho > 5, step_size * rectifier * square_correction.sqrt(), 0).float()
        plain = torch.where(rho > 5, 0, step_size).float()
        for index, (param, grad, mean, square) in enumerate(zip(params, grads, means, squares, strict=True)):
            root = square.lerp_(grad * grad, square_rate).sqrt().add_(eps)
            param.addcmul_(mean.lerp_(grad, mean_rate), torch.addcdiv(plain[index], adaptive[index], root), value=-1)


class RMSpropStepper(Stepper):
    averages = ("momentum_buffer", "square_avg")

    def derive_coefficients(self) -> list[float]:
        decay, momentum = self.settings["weight_decay"], self.settings["momentum"]
        self.decays_gradient, self.has_momentum = decay != 0, momentum != 0
        return [1.0 - self.settings["alpha"], self.settings["eps"], decay, momentum]

    def move(
        self, params: list[Tensor], grads: list[Any], means: list[Tensor], squares: list[Tensor], counts: list[Tensor]
    ) -> None:
        square_rate, eps, decay, momentum = self.coefficients.unbind()
        for param, grad, mean, square, count in zip(params, grads, means, squares, counts, strict=True):
            count.add_(1)
            if self.decays_gradient:
                grad = grad + decay * param
            root = square.lerp_(grad * grad, square_rate).sqrt().add_(eps)
            if self.has_momentum:
                param.sub_(self.lr * mean.mul_(momentum).addcdiv_(grad, root))
            else:
                param.addcdiv_(grad * self.lr, root, value=-1)


class TensorOptimizer(Optimizer):
    """`inspect.unwrap` takes a wrapper off torch.optim's methods that imports the compiler, which takes seconds."""

    stepper_class: type[Stepper]
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = ParamGroup(param_group)
        inspect.unwrap(Optimizer.add_param_group)(self, group)
        group.stepper = self.stepper_class(group["params"], {name: group[name] for name in self.defaults})
        # Made now, or the first step would be compiled apart from the later ones.
        for param in group["params"]:
            self.state[param] = self.state.get(param) or group.stepper.first_state(param)

    @property
    def steppers(self) -> list[Stepper]:
        # On seeing the attribute `param_groups`, the compiler would fix the parameters' addresses.
        return [group.stepper for group in self.__dict__["param_groups"]]

    @property
    def params(self) -> list[Tensor]:
        return [param for stepper in self.steppers for param in stepper.params]

    @property
    def steps(self) -> int:
        """The most that any parameter has taken."""
        return max((int(own["step"]) for own in self.state.values() if own), default=0)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for stepper in self.steppers:
                stepper.step(self.state)
        return loss

    # Without these marks a scheduler wraps `step`, to check the order of calls, in code that does not compile.
    vars(step)["_wrapped_by_lr_sched"] = _opt_called = True

    def state_dict(self) -> dict[str, Any]:
        return inspect.unwrap(Optimizer.state_dict)(self) | {"steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The tensors are copied, so one saved state can be loaded many times."""
        state_dict = migrated_optimizer(state_dict, self, self.stepper_class.averages)
        for group, stepper, saved in zip(self.param_groups, self.steppers, state_dict["param_groups"], strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            for param, index in zip(group["params"], saved["params"], strict=True):
                state = stepper.first_state(param)
                for name in state.keys() & state_dict["state"].get(index, {}).keys():
                    state[name].copy_(state_dict["state"][index][name].view_as(state[name]))
                self.state[param] = state

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state["defaults"])
        super().__setstate__(state)
        self.defaults = defaults  # torch.optim adds one that is no setting of a stepper


class Adam(TensorOptimizer):
    """Kingma and Ba (2015), with the results of torch.optim.Adam. With `decoupled_weight_decay` it is AdamW."""

    stepper_class = AdamStepper

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **decay})


class RAdam(TensorOptimizer):
    """Adam whose steps start small and grow (Liu et al. 2020), with the results of torch.optim.RAdam."""

    stepper_class = RAdamStepper

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})


class RMSprop(TensorOptimizer):
    """Tieleman and Hinton (2012), with the results of torch.optim.RMSprop."""

    stepper_class = RMSpropStepper

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, defaults)


def gradient_step(
    optimizer: Optimizer,
    loss: Tensor,
    max_grad_norm: float | None = None,
    combine: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None,
) -> Tensor:
    """Lower `loss` by one step on the optimiser's own parameters, and return the gradient's norm before clipping.

    Each one's `grad` becomes its clipped gradient, and no gradient reaches any other tensor.
    `combine` turns this process's gradients into those of all processes.
    """
    params = parameters_of(optimizer)
    for param in params:
        param.grad = None  # a frozen one must not move along an old gradient
    params = [param for param in params if param.requires_grad]

    grads = torch.autograd.grad(loss, params, materialize_grads=True)
    if combine is not None:
        grads = tuple(combine(grads))
    norm = gradient_norm(grads)
    if max_grad_norm is not None:
        scale = (max_grad_norm / (norm + 1e-6)).clamp(max=1)
        grads = tuple(grad * scale for grad in grads)

    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.contiguous()
    optimizer.step()
    return norm


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    if isinstance(optimizer, TensorOptimizer):
        return optimizer.params
    if torch.compiler.is_compiling():
        raise NotImplementedError("optimisers from torch.optim do not compile into one graph")
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradient_norm(grads: Sequence[Tensor]) -> Tensor:
    if grads[0].is_cuda and not torch.compiler.is_compiling():
        return torch.nn.utils.get_total_norm(grads)  # one kernel for all tensors
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(grad) for grad in grads]))


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    """Give every parameter group this learning rate."""
    for group in optimizer.param_groups:
        group["lr"] = float(learning_rate)

"""Any optimiser of `torch.optim`'s form. Clients' gradients are stacked, and each has its own optimiser."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from widefed.algorithms.optimizers import OPTIMIZERS, SGD, Adam, AdamW, Optimizer
from widefed.config.settings import FROM_PYTHON
from widefed.errors import InputError, one_line, unknown
from widefed.parts import name_and_parameters, parse_part, spell_part

CLASSES = {
    name.lower(): each
    for name, each in vars(torch.optim).items()
    if isinstance(each, type) and issubclass(each, torch.optim.Optimizer) and name != "Optimizer"
}
# Enough matrices for a function that splits its parameters into groups by position or by shape.
STAND_IN_PARAMETERS = 64


@dataclass(frozen=True)
class TorchOptimizer(Optimizer):
    """`lr` is the first group's own, and `weight_decay` the largest. Other values scale every group's."""

    name: str  # type: ignore[misc]  # This one class stands for many optimisers.
    spelling: str
    make: Callable[[list[Tensor]], torch.optim.Optimizer] = field(compare=False)
    lr: float
    weight_decay: float | None  # None if it has no such option.
    needs_closure: bool = False

    def __str__(self) -> str:
        return self.spelling

    def build(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        optimizer = _made(self.make, list(parameters))
        for group in optimizer.param_groups:
            for key, own, wanted in (
                ("lr", self.lr, lr),
                ("weight_decay", self.weight_decay or 0, weight_decay),
            ):
                if wanted != own:
                    group[key] = wanted if group[key] == own else wanted * group[key] / own
        return optimizer

    def new_state(self, weights: Tensor) -> list[Tensor]:
        return []


def read_optimizer(setting: object, given: object) -> tuple[Optimizer, float, float | None]:
    """The optimiser, with its own learning rate and weight decay. `given` is the Python object, if any."""
    if setting == FROM_PYTHON:
        own = _from_function(FROM_PYTHON, given)
        return _as_built_in(given) or own, own.lr, own.weight_decay
    name, parameters = name_and_parameters("optimizer", setting)
    if misplaced := sorted(parameters.keys() & {"lr", "weight_decay"}):
        raise InputError(f"{misplaced[0]} is a setting of its own, so leave it out of optimizer.")
    if name in OPTIMIZERS:
        built_in = parse_part("optimizer", setting, OPTIMIZERS)
        return built_in, built_in.default_lr, built_in.default_weight_decay
    if name not in CLASSES:
        raise unknown("optimizer", name, OPTIMIZERS | CLASSES)
    options = _options(name, parameters)
    own = _from_function(spell_part(name, parameters), partial(CLASSES[name], **options))
    return own, own.lr, own.weight_decay


def _options(name: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for the class. As for adam, `betas` is written as beta1 and beta2."""
    signature = inspect.signature(CLASSES[name]).parameters
    known = [key for key in signature if key not in ("params", "lr", "weight_decay", "betas")]
    known += ["beta1", "beta2"] if "betas" in signature else []
    for key in parameters:
        if key not in known:
            raise unknown(f"{name} parameter", key, known)
    options = {key: _literal(str(value)) for key, value in parameters.items()}
    if "betas" in signature:
        first, second = signature["betas"].default
        options["betas"] = options.pop("beta1", first), options.pop("beta2", second)
    return options


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize())
    return text


def _from_function(spelling: str, function: Any) -> TorchOptimizer:
    if isinstance(function, torch.optim.Optimizer) or not callable(function):
        raise InputError(
            "Each client needs an optimiser of its own, so optimizer must be a class such as "
            "torch.optim.RMSprop, or a function from parameters to an optimiser, not an object of type "
            f"{type(function).__name__}."
        )
    make = function
    with suppress(ValueError, KeyError):  # There may be no signature, or no such parameter.
        if inspect.signature(function).parameters["lr"].default is inspect.Parameter.empty:
            make = partial(function, lr=Adam().default_lr)
    made = _made(make, [nn.Parameter(torch.zeros(2, 2)) for _ in range(STAND_IN_PARAMETERS)])
    first = made.param_groups[0]
    if not first.get("lr"):
        raise InputError("The optimizer's first parameter group needs a learning rate above 0, as its lr.")
    closure = inspect.signature(made.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    decay = max(group["weight_decay"] for group in made.param_groups) if "weight_decay" in first else None
    return TorchOptimizer(
        type(made).__name__.lower(), spelling, make, float(first["lr"]), decay, needs_closure
    )


def _made(make: Callable[..., Any], parameters: list[Any]) -> torch.optim.Optimizer:
    given = set(map(id, parameters))
    try:
        made = make(parameters)
    except Exception as error:
        raise InputError(f"Making the optimizer failed ({one_line(error)}).") from error
    if not isinstance(made, torch.optim.Optimizer):
        raise InputError(f"optimizer must return a torch.optim.Optimizer, not a {type(made).__name__}.")
    if any(id(each) not in given for group in made.param_groups for each in group["params"]):
        raise InputError(
            "The optimizer holds parameters that it was not given, but widefed trains copies of the model. "
            "Make its groups from the function's argument, which lists the trainable parameters in the order "
            "of model.parameters(), as in parameters[:-2] and parameters[-2:]."
        )
    return made


def _as_built_in(function: Any) -> Optimizer | None:
    """The stacked form of PyTorch's SGD, Adam or AdamW, also with `functools.partial`'s usual keywords."""
    is_partial = isinstance(function, partial) and not function.args
    kind, keywords = (function.func, function.keywords) if is_partial else (function, {})
    ignored = ("lr", "weight_decay", "foreach", "fused")
    options = {key: value for key, value in keywords.items() if key not in ignored}
    if kind is torch.optim.SGD and options.keys() <= {"momentum", "nesterov"}:
        return SGD(**options)
    if kind in (torch.optim.Adam, torch.optim.AdamW) and options.keys() <= {"betas", "eps"}:
        return (Adam if kind is torch.optim.Adam else AdamW)(*options.pop("betas", ()), **options)
    return None

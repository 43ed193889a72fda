"""Two ways of running a model draw different random numbers. To compare them, every draw is made constant."""

from typing import Any

import torch

from widefed.compiler.torch_internals import Intercept, arguments_by_name, aten

CONSTANT_DRAW = 0.75
REAL_DRAWS = {
    *(aten.bernoulli, aten.bernoulli_, aten.normal, aten.normal_, aten.normal_functional),
    *(aten.uniform, aten.uniform_, aten.rand, aten.rand_like, aten.randn, aten.randn_like),
    *(aten.exponential, aten.exponential_, aten._standard_gamma, aten._sample_dirichlet),
    *(aten.cauchy, aten.cauchy_, aten.log_normal, aten.log_normal_),
}
COUNT_DRAWS = {aten.poisson, aten.binomial, aten.geometric, aten.geometric_}
RANGE_DRAWS = {aten.randint, aten.randint_like, aten.random, aten.random_}


def constant_draws() -> Intercept:
    return Intercept(_with_constant_draws)


def _with_constant_draws(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten.native_dropout.default:
        return op(args[0], 0.0, args[2])
    kind, result = op.overloadpacket, op(*args, **kwargs)
    if kind in REAL_DRAWS:
        return result.fill_(CONSTANT_DRAW)
    if kind in COUNT_DRAWS:
        return result.fill_(1)
    if kind in RANGE_DRAWS:
        named = arguments_by_name(op, args, kwargs)
        low, high = named.get("low", named.get("from", 0)), named.get("high", named.get("to"))
        return result.fill_(low if high is None else (low + high) // 2)
    if kind is aten.randperm:
        return result.copy_(torch.arange(len(result)).roll(1))
    if kind is aten.multinomial:  # The first classes in turn, whatever the rounding of their probabilities.
        return result.copy_(torch.arange(result.shape[-1]) % args[0].shape[-1])
    return result

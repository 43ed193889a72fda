"""Generated problems have the constants that were asked for, by autograd."""

import numpy as np
import pytest
import torch
from helpers import (
    exactly,
)

from widefed.data.problems import Logistic, ProblemInstance, Quadratic
from widefed.models.objectives import OBJECTIVES


@pytest.mark.parametrize("clients", [2, 5])
@pytest.mark.parametrize("kind", [Quadratic, Logistic])
def test_a_generated_problem_has_the_constants_and_the_optimum_that_were_chosen(kind, clients):
    instance = ProblemInstance(kind(L=3, sigma=2, zeta=0.5, distance=4, condition=6, dim=5, rows=7), clients)
    source, model = instance.source(), OBJECTIVES[kind.name]((5,), 1)

    def losses(w):
        return torch.func.functional_call(model, {"w": w}, source.train.inputs) - source.train.targets

    def gradients(w):
        return torch.autograd.functional.jacobian(losses, w).view(clients, 7, 5)

    best, zero = torch.from_numpy(instance.optimum), torch.zeros(5).double()
    assert [
        best.norm().item(),
        losses(best).mean().item(),
        gradients(best).mean((0, 1)).norm().item(),
    ] == exactly([4, 0, 0])
    assert losses(zero).mean().item() == exactly(instance.first_gap)
    for w in (zero, best, 9 * best.flip(0)):
        each = gradients(w)
        assert (each.mean(1) - each.mean((0, 1))).norm(dim=1).tolist() == exactly([0.5] * clients)
        assert each.var(1, correction=0).sum(1).tolist() == exactly([4] * clients)
        curvatures = torch.linalg.eigvalsh(
            torch.autograd.functional.hessian(lambda w: losses(w)[:7].mean(), w)
        )
        assert 0.5 - 1e-9 <= curvatures[0] <= curvatures[-1] <= 3 + 1e-9
        assert w is not zero or curvatures[-1].item() == exactly(3)


def test_kappa_of_unequal_quadratics_is_the_supremum():
    instance = ProblemInstance(Quadratic(mismatch=0.3, dim=2, condition=3), 3)
    points = instance.optimum + np.stack(np.meshgrid(*[np.linspace(-3, 3, 601)] * 2), -1).reshape(-1, 1, 2)
    gradients = np.einsum("kij,pkj->pki", instance.hessians, points - instance.centres)
    excess = (gradients**2).sum(2).mean(1) - 2 * (gradients.mean(1) ** 2).sum(1)
    assert instance.kappa(2**0.5) ** 2 == pytest.approx(excess.max(), abs=1e-4)
    assert (instance.kappa(2**0.5) > 1, instance.kappa(1), instance.zeta) == (True, np.inf, np.inf)

"""A deployed run diverges as its simulation does, and one site's scores cannot stop it."""

import pytest
import torch
from deployment.local_network import LocalNetwork
from helpers import assert_same_model

import widefed
from widefed.deployment.messages import Message

pytestmark = pytest.mark.usefixtures("without_reports")

# In evaluation, it outputs NaN after 25 steps of training.
FAILING = """
import torch
class Net(torch.nn.Linear):
    def __init__(self, in_features, outputs):
        super().__init__(in_features, outputs)
        self.register_buffer("steps", torch.zeros(()))
    def forward(self, x):
        if self.training:
            self.steps += 1
            return super().forward(x)
        return super().forward(x) + 0 * (25 - self.steps).sqrt()
"""


@pytest.mark.parametrize(
    "settings",
    [{"eval_every": 1}, {"eval_every": 2, "algorithm": "scaffold"}, {"eval_every": 1, "test_share": 0}],
)
def test_a_model_without_a_finite_loss_has_diverged(settings, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    network = LocalNetwork(tmp_path, model=f"{tmp_path / 'failing.py'}:Net", local_steps=10, **settings)
    with pytest.raises(widefed.Diverged) as simulated:
        network.simulate()
    for _ in range(2):
        with pytest.raises(widefed.Diverged, match=r"in round 3: .* loss was not finite"):
            network.train()
        kept = widefed.load(tmp_path / "run", model=simulated.value.result.model)
        assert (kept.summary["status"], kept.summary["rounds"]) == ("diverged", 2)
        assert_same_model(kept.model, simulated.value.result.model, 1e-9)


def test_one_site_whose_scores_are_not_finite_is_left_out(tmp_path):
    network = LocalNetwork(tmp_path, eval_every=1)
    broken = Message(tensors={"scores": torch.full((3, 4), torch.nan).double()})
    network.intercept = lambda site, fields, reply: (
        broken if (site, fields["task"]) == ("West", "score") else reply
    )
    assert network.train().summary["unscored_sites"] == ["West"]

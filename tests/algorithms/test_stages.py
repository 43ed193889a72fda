"""Update stages, and the refusals that follow from what parts declare."""

from dataclasses import dataclass

import pytest
from helpers import exactly, pushing, run

import widefed
from widefed.algorithms.compression import COMPRESSORS, Compressor
from widefed.algorithms.requirements import Breaks, Needs, Property, require_compatible


@dataclass(frozen=True)
class Delayed(Compressor):
    """Sends the previous round's update in place of this round's."""

    name = "delayed"
    keeps_client_state = True

    def transform(self, updates, context):
        context.new_state["previous"] = updates.clone()
        return context.read_state("previous", updates.new_zeros(1, updates.shape[1]))

    def requirements(self):
        yield Needs(Property.WHOLE_COHORT, "delayed needs every update", "Use fedavg.")

    def summary(self, sampling_rate, rounds, clients):
        return {"updates_withheld": clients}


def test_a_new_stage_transforms_keeps_state_reports_and_is_refused_without_any_other_change(monkeypatch):
    monkeypatch.setitem(COMPRESSORS, "delayed", Delayed)
    job = pushing([1.0, 0.0], [3.0, 2.0]) | {"compress": "delayed"}
    result = run(**job, rounds=3)
    assert result.model.x.tolist() == exactly([4.0, 2.0])
    assert result.summary["updates_withheld"] == 2
    with pytest.raises(
        widefed.InputError, match=r"^delayed needs every update, but fedbuff .*\. Use fedavg\.$"
    ):
        run(**job, algorithm="fedbuff")


def test_only_a_need_and_a_breach_of_the_same_property_conflict():
    need = Needs(Property.NO_NOISE, "a needs it", "Drop a.")
    require_compatible([need, need, Breaks(Property.WEIGHTED_SUM, "b breaks another")])
    with pytest.raises(widefed.InputError, match=r"^a needs it, but c breaks it\. Drop c\.$"):
        require_compatible([Breaks(Property.NO_NOISE, "c breaks it", "Drop c."), need])

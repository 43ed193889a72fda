"""A run's test scores beside those of the constant prediction."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from widefed.report.digits import share, significant

# A loss must be below this share of the constant's to count as better.
CLEAR_GAIN = 0.99


class BesideConstant(NamedTuple):
    score: str
    own: str
    constant: str
    prediction: str


def beside_constant(summary: Mapping[str, Any]) -> BesideConstant | None:
    """The accuracy, or else the RMSE. None if the run lacks either score, as older folders do."""
    if summary.get("constant_test_loss") is None or summary["test_loss"] is None:
        return None
    if summary["constant_test_accuracy"] is None:
        errors = (significant(math.sqrt(summary[key]), 3) for key in ("test_loss", "constant_test_loss"))
        return BesideConstant("test RMSE", next(errors), next(errors), "the training rows' mean")
    if summary["test_accuracy"] is None:
        return None
    own, constant = (share(summary[key], percent=True) for key in ("test_accuracy", "constant_test_accuracy"))
    return BesideConstant("test accuracy", own, constant, "the commonest class")


def shortfall(summary: Mapping[str, Any], is_named: bool = False) -> str:
    """A sentence if the global model does not beat the constant. `is_named` says that it was just named."""
    if not (scores := beside_constant(summary)):
        return ""
    constant = "that" if is_named else f"always predicting {scores.prediction}"
    has_lower_loss = summary["test_loss"] < CLEAR_GAIN * summary["constant_test_loss"]
    is_more_accurate = has_lower_loss
    if summary["constant_test_accuracy"] is not None:
        is_more_accurate = summary["test_accuracy"] > summary["constant_test_accuracy"]
    if has_lower_loss and is_more_accurate:
        return ""
    if has_lower_loss:
        return (
            f"The model is no more accurate than {constant}, though its probabilities are better than the "
            "class shares."
        )
    if is_more_accurate:
        return "By test loss, the model is no better than always predicting the class shares."
    return f"The model is no better than {constant}."

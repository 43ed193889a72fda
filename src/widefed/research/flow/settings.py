"""Each experiment's settings, which give its flags, help and validation. This loads without PyTorch."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from widefed.config.settings import Device
from widefed.errors import InputError, unknown
from widefed.parts import Count, NonNegative, Positive, Whole, invalid_value

MAX_SIZES = 1000
# A picture cannot tell more directions than these apart.
MAX_SPREAD_TEACHER = 8


def _read_sizes(value: Any) -> Any:
    """Read a list such as 10,15,20, a range such as 1-30, or one number."""
    if not isinstance(value, str):
        return list(value)[: MAX_SIZES + 1] if hasattr(value, "__iter__") else [value]
    numbers: list[Any] = []
    for piece in filter(None, map(str.strip, value.split(","))):
        span = re.fullmatch(r"([0-9]{1,9})\s*[-–]\s*([0-9]{1,9})", piece)
        in_range = range(int(span[1]), int(span[2]) + 1)[: MAX_SIZES + 1] if span else ()
        numbers += in_range or [piece]  # Validation refuses a piece that is not a number.
    return numbers


Item = TypeVar("Item")
ListOf = Annotated[list[Item], BeforeValidator(_read_sizes), Field(min_length=1, max_length=MAX_SIZES)]
Size = Annotated[Count, Field(le=1_000_000)]
Sizes = ListOf[Size]
Gradient = Literal["exact", "sampled"]


def _setting(default: Any, description: str) -> Any:
    return Field(default, description=description, validate_default=True)


class FlowSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    seed: Whole = _setting(0, "The seed of the networks and the samples.")
    device: Device = _setting("auto", "auto, cpu or cuda.")


class Trajectories(FlowSettings):
    """Neurons in two dimensions on their way to a teacher's."""

    teacher: Sizes = _setting("4", "The teacher's width: one number, or one for each width.")
    widths: Sizes = _setting("5,20,100,1000", "The student's widths.")
    directions: Literal["spread", "random"] | None = _setting(
        None, f"The teacher's: spread or random (default: spread for up to {MAX_SPREAD_TEACHER} neurons)."
    )
    steps: Count = _setting(10_000, "Steps of gradient descent.")
    gradient: Gradient = _setting("sampled", "sampled or exact.")
    batch_size: Size = _setting(100, "Fresh samples in a step.")
    lr: Positive | None = _setting(None, "The learning rate (default 0.15/√teacher).")


class TeacherStudent(FlowSettings):
    """How often a student of each width learns a teacher network."""

    dim: Size = _setting(100, "The dimension of the inputs.")
    teacher: Size = _setting(10, "The teacher's width.")
    widths: Sizes = _setting("1-30", "The student's widths, as in 10,15,20 or 1-30.")
    repeats: Size = _setting(30, "Runs at each width, each with its own teacher.")
    steps: Count = _setting(10_000, "Steps of gradient descent.")
    gradient: Gradient = _setting("exact", "exact or sampled.")
    batch_size: Size = _setting(100, "Fresh samples in a step, if the gradient is sampled.")
    lr: Positive | None = _setting(
        None, "The learning rate (default 0.2, or less for a teacher with many neurons for its inputs)."
    )
    output_lr: NonNegative | None = _setting(None, "The output weights' learning rate (default: lr).")
    escape: Annotated[Whole, Field(le=100)] = _setting(
        0, "Neurons that the certificate may add to a run that is stuck."
    )


class SpuriousMinima(FlowSettings):
    """How often descent stalls in a local minimum, in Safran and Shamir's setting."""

    teacher: Sizes = _setting("8,10", "The teacher's width, which is also the dimension of its inputs.")
    widths: Sizes | None = _setting(None, "The student's widths (default: the teacher's, and one more).")
    repeats: Size = _setting(1000, "Runs at each width.")
    steps: Count = _setting(200_000, "The most steps that a run may take.")
    lr: Positive = _setting(0.1, "The learning rate.")


class Limit(FlowSettings):
    """Particles approaching the infinite-width solution, in two dimensions."""

    teacher: Size = _setting(4, "The teacher's width.")
    widths: Sizes = _setting("16,32,64,128,256,512,1024", "The student's widths.")
    repeats: Size = _setting(16, "Runs at each width.")
    time: Annotated[Positive, Field(le=1000)] = _setting(3.0, "How long the flow runs.")
    cells: Annotated[Count, Field(ge=16, le=16_384)] = _setting(512, "Cells of the grid on the circle.")


class Jko(FlowSettings):
    """The implicit JKO step against gradient descent, in two dimensions."""

    teacher: Size = _setting(4, "The teacher's width.")
    width: Annotated[Count, Field(le=4096)] = _setting(32, "The student's width.")
    repeats: Size = _setting(5, "Students, each from its own start.")
    time: Annotated[Positive, Field(le=1000)] = _setting(2.0, "When the schemes are compared with the flow.")
    steps: Sizes = _setting("16,32,64,128,256", "The numbers of steps in which they reach that time.")
    lrs: ListOf[Annotated[float, Field(ge=1e-6, le=1e6)]] = _setting(
        "0.1,0.2,0.5,1,2,5,10", "The step lengths at which stability is tested."
    )


class Polar(FlowSettings):
    """The flow in polar form, where neurons turn and their masses grow."""

    teacher: Size = _setting(4, "The teacher's width.")
    width: Size = _setting(100, "The student's width.")
    repeats: Size = _setting(3, "Students, each from its own start.")
    time: Annotated[Positive, Field(le=10_000)] = _setting(600.0, "How long the flow runs.")


class NeuralOde(FlowSettings):
    """Residual networks approaching a neural ODE as they deepen."""

    depths: ListOf[Annotated[Count, Field(le=4096)]] = _setting(
        "4,8,16,32,64,128,256", "The residual networks' depths."
    )
    repeats: Size = _setting(5, "ODEs, each trained from its own start.")
    steps: Count = _setting(100, "Steps of Adam in training each ODE.")
    lr: Annotated[Positive, Field(le=1)] = _setting(0.1, "Adam's learning rate.")


class Lazy(FlowSettings):
    """Mean-field against lazy training, on two classes in the plane."""

    widths: Sizes = _setting("32,128,512,2048", "The networks' widths.")
    repeats: Size = _setting(3, "Runs at each width.")
    examples: Annotated[Size, Field(ge=4)] = _setting(120, "Training examples.")
    steps: Count = _setting(3000, "Steps of gradient descent on the logistic loss.")
    lr: Positive = _setting(1.0, "The learning rate.")


class Approximation(FlowSettings):
    """The largest error on a function, against a network's width and against its depth."""

    function: str = _setting("sine", "sine, runge, kink, or your own from [n, dim] to [n], as file.py:name.")
    dim: Annotated[Count, Field(le=3)] = _setting(1, "The function is on the cube [0, 1]^dim.")
    widths: ListOf[Annotated[Count, Field(le=512)]] = _setting("1,2,4,8,16,32", "Two-layer networks' widths.")
    depths: ListOf[Annotated[Count, Field(le=64)]] = _setting("1,2,4,8", "Residual networks' depths.")
    state: Annotated[Count, Field(le=8)] = _setting(2, "The residual networks' width.")
    activation: Literal["sigmoid", "tanh", "relu", "leaky-relu"] = _setting(
        "tanh", "tanh, sigmoid, relu or leaky-relu."
    )
    repeats: Size = _setting(5, "Fits at each size.")
    steps: Count = _setting(150, "Levenberg-Marquardt steps in each fit.")


Question = Literal["limits", "width", "aggregation", "particles"]


def _read_names(value: Any) -> Any:
    return [each.strip() for each in value.split(",")] if isinstance(value, str) else value


class Federated(FlowSettings):
    """Federated learning at infinite width."""

    questions: Annotated[list[Question], BeforeValidator(_read_names), Field(min_length=1)] = _setting(
        "limits,width,aggregation,particles", "Which to answer, of limits, width, aggregation and particles."
    )
    data: Literal["mnist", "fashion-mnist", "digits"] = _setting(
        "mnist", "The real data: mnist, fashion-mnist or digits."
    )
    rows: Annotated[Count, Field(ge=25, le=10_000)] = _setting(2000, "Real examples for the lazy limit.")
    widths: Sizes = _setting("32,128,512,2048", "The widths for the questions limits and width.")
    width: Annotated[Count, Field(le=4096)] = _setting(128, "The width for aggregation and particles.")
    repeats: Annotated[Count, Field(ge=3, le=100)] = _setting(5, "The number of seeds.")
    rounds: Count = _setting(20, "Rounds of every run.")


Images = Literal["mnist", "fashion-mnist", "cifar10", "digits"]


class DeepSettings(FlowSettings):
    model: Literal["wide-mlp", "wide-cnn"] = _setting("wide-mlp", "wide-mlp or wide-cnn.")
    depth: Annotated[Count, Field(le=6)] = _setting(3, "The number of hidden layers.")
    repeats: Annotated[Count, Field(ge=3, le=100)] = _setting(5, "The number of seeds.")


class Activations(DeepSettings):
    """The change in each layer's activations against width, beside standard scaling."""

    data: Images = _setting("mnist", "mnist, fashion-mnist, cifar10 or digits.")
    widths: Sizes | None = _setting(None, "The widths (default: 64 to 1024, or 16 to 256 for wide-cnn).")
    steps: Count = _setting(3, "The steps before the change is measured.")


class RateTransfer(DeepSettings):
    """The best learning rate of a deep network against width, beside standard scaling."""

    data: Images = _setting("mnist", "mnist, fashion-mnist, cifar10 or digits.")
    widths: Annotated[Sizes, Field(min_length=2, max_length=7)] = _setting("16,32,64,128", "The widths.")
    optimizers: Annotated[list[Literal["sgd", "adam"]], BeforeValidator(_read_names), Field(min_length=1)] = (
        _setting("sgd,adam", "Which to try, of sgd and adam.")
    )
    rounds: Count = _setting(20, "Rounds of every run.")


class DeepWidth(DeepSettings):
    """Drift, the loss barrier, the gap to centralised training and SCAFFOLD's gain against width."""

    data: Annotated[list[Images], BeforeValidator(_read_names), Field(min_length=1)] = _setting(
        "mnist,cifar10", "Which to use, of mnist, fashion-mnist, cifar10 and digits."
    )
    widths: Sizes | None = _setting(None, "The widths (default: 32,128,512, or 8,32,128 for wide-cnn).")
    rounds: Count = _setting(20, "Rounds of every run.")
    local_steps: Count = _setting(20, "A client's steps in a round.")
    lr: Positive = _setting(0.01, "The learning rate of every run.")


EXPERIMENTS: dict[str, type[FlowSettings]] = {
    "trajectories": Trajectories,
    "teacher-student": TeacherStudent,
    "spurious-minima": SpuriousMinima,
    "limit": Limit,
    "jko": Jko,
    "polar": Polar,
    "neural-ode": NeuralOde,
    "lazy": Lazy,
    "approximation": Approximation,
    "federated": Federated,
    "activations": Activations,
    "rate-transfer": RateTransfer,
    "deep-width": DeepWidth,
}


def read_flow_settings(experiment: str, values: Mapping[str, Any]) -> FlowSettings:
    """A value of None counts as not given."""
    if experiment not in EXPERIMENTS:
        raise unknown("experiment", str(experiment), EXPERIMENTS)
    model = EXPERIMENTS[experiment]
    for key in values:
        if key not in model.model_fields:
            raise unknown(f"{experiment} setting", key, model.model_fields)
    try:
        settings = model.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise invalid_value(error) from None
    may_repeat = isinstance(settings, Trajectories)  # Its lists pair each teacher with a width.
    for key, value in settings:
        if isinstance(value, list) and len(set(value)) < len(value) and not may_repeat:
            raise InputError(f"{key} lists a value twice.")
    return settings

"""The typed keywords of each experiment of `flow`.

`make keywords` writes this file. Do not edit it.
"""

# mypy: disable-error-code="no-overload-impl"
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, overload

from widefed.api.arguments import Progress
from widefed.api.setting_types import PathLike
from widefed.research.flow.result import FlowResult


class Trajectories(TypedDict, total=False):
    """Neurons in two dimensions on their way to a teacher's."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    teacher: str | int | Iterable[int] | None
    """The teacher's width: one number, or one for each width. Default: '4'."""
    widths: str | int | Iterable[int] | None
    """The student's widths. Default: '5,20,100,1000'."""
    directions: Literal["spread", "random"] | None
    """The teacher's: spread or random (default: spread for up to 8 neurons)."""
    steps: int | None
    """Steps of gradient descent. Default: 10000."""
    gradient: Literal["exact", "sampled"] | None
    """sampled or exact. Default: 'sampled'."""
    batch_size: int | None
    """Fresh samples in a step. Default: 100."""
    lr: float | None
    """The learning rate (default 0.15/√teacher)."""


class TeacherStudent(TypedDict, total=False):
    """How often a student of each width learns a teacher network."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    dim: int | None
    """The dimension of the inputs. Default: 100."""
    teacher: int | None
    """The teacher's width. Default: 10."""
    widths: str | int | Iterable[int] | None
    """The student's widths, as in 10,15,20 or 1-30. Default: '1-30'."""
    repeats: int | None
    """Runs at each width, each with its own teacher. Default: 30."""
    steps: int | None
    """Steps of gradient descent. Default: 10000."""
    gradient: Literal["exact", "sampled"] | None
    """exact or sampled. Default: 'exact'."""
    batch_size: int | None
    """Fresh samples in a step, if the gradient is sampled. Default: 100."""
    lr: float | None
    """The learning rate (default 0.2, or less for a teacher with many neurons for its inputs)."""
    output_lr: float | None
    """The output weights' learning rate (default: lr)."""
    escape: int | None
    """Neurons that the certificate may add to a run that is stuck. Default: 0."""


class SpuriousMinima(TypedDict, total=False):
    """How often descent stalls in a local minimum, in Safran and Shamir's setting."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    teacher: str | int | Iterable[int] | None
    """The teacher's width, which is also the dimension of its inputs. Default: '8,10'."""
    widths: str | int | Iterable[int] | None
    """The student's widths (default: the teacher's, and one more)."""
    repeats: int | None
    """Runs at each width. Default: 1000."""
    steps: int | None
    """The most steps that a run may take. Default: 200000."""
    lr: float | None
    """The learning rate. Default: 0.1."""


class Limit(TypedDict, total=False):
    """Particles approaching the infinite-width solution, in two dimensions."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    teacher: int | None
    """The teacher's width. Default: 4."""
    widths: str | int | Iterable[int] | None
    """The student's widths. Default: '16,32,64,128,256,512,1024'."""
    repeats: int | None
    """Runs at each width. Default: 16."""
    time: float | None
    """How long the flow runs. Default: 3.0."""
    cells: int | None
    """Cells of the grid on the circle. Default: 512."""


class Jko(TypedDict, total=False):
    """The implicit JKO step against gradient descent, in two dimensions."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    teacher: int | None
    """The teacher's width. Default: 4."""
    width: int | None
    """The student's width. Default: 32."""
    repeats: int | None
    """Students, each from its own start. Default: 5."""
    time: float | None
    """When the schemes are compared with the flow. Default: 2.0."""
    steps: str | int | Iterable[int] | None
    """The numbers of steps in which they reach that time. Default: '16,32,64,128,256'."""
    lrs: str | float | Iterable[float] | None
    """The step lengths at which stability is tested. Default: '0.1,0.2,0.5,1,2,5,10'."""


class Polar(TypedDict, total=False):
    """The flow in polar form, where neurons turn and their masses grow."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    teacher: int | None
    """The teacher's width. Default: 4."""
    width: int | None
    """The student's width. Default: 100."""
    repeats: int | None
    """Students, each from its own start. Default: 3."""
    time: float | None
    """How long the flow runs. Default: 600.0."""


class NeuralOde(TypedDict, total=False):
    """Residual networks approaching a neural ODE as they deepen."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    depths: str | int | Iterable[int] | None
    """The residual networks' depths. Default: '4,8,16,32,64,128,256'."""
    repeats: int | None
    """ODEs, each trained from its own start. Default: 5."""
    steps: int | None
    """Steps of Adam in training each ODE. Default: 100."""
    lr: float | None
    """Adam's learning rate. Default: 0.1."""


class Lazy(TypedDict, total=False):
    """Mean-field against lazy training, on two classes in the plane."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    widths: str | int | Iterable[int] | None
    """The networks' widths. Default: '32,128,512,2048'."""
    repeats: int | None
    """Runs at each width. Default: 3."""
    examples: int | None
    """Training examples. Default: 120."""
    steps: int | None
    """Steps of gradient descent on the logistic loss. Default: 3000."""
    lr: float | None
    """The learning rate. Default: 1.0."""


class Approximation(TypedDict, total=False):
    """The largest error on a function, against a network's width and against its depth."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    function: str | None
    """sine, runge, kink, or your own from [n, dim] to [n], as file.py:name. Default: 'sine'."""
    dim: int | None
    """The function is on the cube [0, 1]^dim. Default: 1."""
    widths: str | int | Iterable[int] | None
    """Two-layer networks' widths. Default: '1,2,4,8,16,32'."""
    depths: str | int | Iterable[int] | None
    """Residual networks' depths. Default: '1,2,4,8'."""
    state: int | None
    """The residual networks' width. Default: 2."""
    activation: Literal["sigmoid", "tanh", "relu", "leaky-relu"] | None
    """tanh, sigmoid, relu or leaky-relu. Default: 'tanh'."""
    repeats: int | None
    """Fits at each size. Default: 5."""
    steps: int | None
    """Levenberg-Marquardt steps in each fit. Default: 150."""


class Federated(TypedDict, total=False):
    """Federated learning at infinite width."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    questions: (
        str
        | Literal["limits", "width", "aggregation", "particles"]
        | Iterable[Literal["limits", "width", "aggregation", "particles"]]
        | None
    )
    """Which to answer, of limits, width, aggregation and particles. Default:
    'limits,width,aggregation,particles'."""
    data: Literal["mnist", "fashion-mnist", "digits"] | None
    """The real data: mnist, fashion-mnist or digits. Default: 'mnist'."""
    rows: int | None
    """Real examples for the lazy limit. Default: 2000."""
    widths: str | int | Iterable[int] | None
    """The widths for the questions limits and width. Default: '32,128,512,2048'."""
    width: int | None
    """The width for aggregation and particles. Default: 128."""
    repeats: int | None
    """The number of seeds. Default: 5."""
    rounds: int | None
    """Rounds of every run. Default: 20."""


class Activations(TypedDict, total=False):
    """The change in each layer's activations against width, beside standard scaling."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    model: Literal["wide-mlp", "wide-cnn"] | None
    """wide-mlp or wide-cnn. Default: 'wide-mlp'."""
    depth: int | None
    """The number of hidden layers. Default: 3."""
    repeats: int | None
    """The number of seeds. Default: 5."""
    data: Literal["mnist", "fashion-mnist", "cifar10", "digits"] | None
    """mnist, fashion-mnist, cifar10 or digits. Default: 'mnist'."""
    widths: str | int | Iterable[int] | None
    """The widths (default: 64 to 1024, or 16 to 256 for wide-cnn)."""
    steps: int | None
    """The steps before the change is measured. Default: 3."""


class RateTransfer(TypedDict, total=False):
    """The best learning rate of a deep network against width, beside standard scaling."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    model: Literal["wide-mlp", "wide-cnn"] | None
    """wide-mlp or wide-cnn. Default: 'wide-mlp'."""
    depth: int | None
    """The number of hidden layers. Default: 3."""
    repeats: int | None
    """The number of seeds. Default: 5."""
    data: Literal["mnist", "fashion-mnist", "cifar10", "digits"] | None
    """mnist, fashion-mnist, cifar10 or digits. Default: 'mnist'."""
    widths: str | int | Iterable[int] | None
    """The widths. Default: '16,32,64,128'."""
    optimizers: str | Literal["sgd", "adam"] | Iterable[Literal["sgd", "adam"]] | None
    """Which to try, of sgd and adam. Default: 'sgd,adam'."""
    rounds: int | None
    """Rounds of every run. Default: 20."""


class DeepWidth(TypedDict, total=False):
    """Drift, the loss barrier, the gap to centralised training and SCAFFOLD's gain against width."""

    seed: int | None
    """The seed of the networks and the samples. Default: 0."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto, cpu or cuda. Default: 'auto'."""
    model: Literal["wide-mlp", "wide-cnn"] | None
    """wide-mlp or wide-cnn. Default: 'wide-mlp'."""
    depth: int | None
    """The number of hidden layers. Default: 3."""
    repeats: int | None
    """The number of seeds. Default: 5."""
    data: (
        str
        | Literal["mnist", "fashion-mnist", "cifar10", "digits"]
        | Iterable[Literal["mnist", "fashion-mnist", "cifar10", "digits"]]
        | None
    )
    """Which to use, of mnist, fashion-mnist, cifar10 and digits. Default: 'mnist,cifar10'."""
    widths: str | int | Iterable[int] | None
    """The widths (default: 32,128,512, or 8,32,128 for wide-cnn)."""
    rounds: int | None
    """Rounds of every run. Default: 20."""
    local_steps: int | None
    """A client's steps in a round. Default: 20."""
    lr: float | None
    """The learning rate of every run. Default: 0.01."""


class AnyFlowSettings(TypedDict, total=False):
    """The settings of all experiments."""

    seed: int | None
    device: Literal["auto", "cpu", "cuda"] | None
    teacher: str | int | Iterable[int] | None
    widths: str | int | Iterable[int] | None
    directions: Literal["spread", "random"] | None
    steps: int | str | Iterable[int] | None
    gradient: Literal["exact", "sampled"] | None
    batch_size: int | None
    lr: float | None
    dim: int | None
    repeats: int | None
    output_lr: float | None
    escape: int | None
    time: float | None
    cells: int | None
    width: int | None
    lrs: str | float | Iterable[float] | None
    depths: str | int | Iterable[int] | None
    examples: int | None
    function: str | None
    state: int | None
    activation: Literal["sigmoid", "tanh", "relu", "leaky-relu"] | None
    questions: (
        str
        | Literal["limits", "width", "aggregation", "particles"]
        | Iterable[Literal["limits", "width", "aggregation", "particles"]]
        | None
    )
    data: (
        Literal["mnist", "fashion-mnist", "digits"]
        | Literal["mnist", "fashion-mnist", "cifar10", "digits"]
        | str
        | Iterable[Literal["mnist", "fashion-mnist", "cifar10", "digits"]]
        | None
    )
    rows: int | None
    rounds: int | None
    model: Literal["wide-mlp", "wide-cnn"] | None
    depth: int | None
    optimizers: str | Literal["sgd", "adam"] | Iterable[Literal["sgd", "adam"]] | None
    local_steps: int | None


# A type checker takes these for `widefed.flow`.
if TYPE_CHECKING:

    @overload
    def flow(
        experiment: Literal["trajectories"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Trajectories],
    ) -> FlowResult:
        """Neurons in two dimensions on their way to a teacher's."""

    @overload
    def flow(
        experiment: Literal["teacher-student"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[TeacherStudent],
    ) -> FlowResult:
        """How often a student of each width learns a teacher network."""

    @overload
    def flow(
        experiment: Literal["spurious-minima"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[SpuriousMinima],
    ) -> FlowResult:
        """How often descent stalls in a local minimum, in Safran and Shamir's setting."""

    @overload
    def flow(
        experiment: Literal["limit"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Limit],
    ) -> FlowResult:
        """Particles approaching the infinite-width solution, in two dimensions."""

    @overload
    def flow(
        experiment: Literal["jko"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Jko],
    ) -> FlowResult:
        """The implicit JKO step against gradient descent, in two dimensions."""

    @overload
    def flow(
        experiment: Literal["polar"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Polar],
    ) -> FlowResult:
        """The flow in polar form, where neurons turn and their masses grow."""

    @overload
    def flow(
        experiment: Literal["neural-ode"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[NeuralOde],
    ) -> FlowResult:
        """Residual networks approaching a neural ODE as they deepen."""

    @overload
    def flow(
        experiment: Literal["lazy"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Lazy],
    ) -> FlowResult:
        """Mean-field against lazy training, on two classes in the plane."""

    @overload
    def flow(
        experiment: Literal["approximation"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Approximation],
    ) -> FlowResult:
        """The largest error on a function, against a network's width and against its depth."""

    @overload
    def flow(
        experiment: Literal["federated"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Federated],
    ) -> FlowResult:
        """Federated learning at infinite width."""

    @overload
    def flow(
        experiment: Literal["activations"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[Activations],
    ) -> FlowResult:
        """The change in each layer's activations against width, beside standard scaling."""

    @overload
    def flow(
        experiment: Literal["rate-transfer"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[RateTransfer],
    ) -> FlowResult:
        """The best learning rate of a deep network against width, beside standard scaling."""

    @overload
    def flow(
        experiment: Literal["deep-width"],
        config: PathLike | None = None,
        *,
        out: PathLike | None = None,
        progress: Progress = True,
        **settings: Unpack[DeepWidth],
    ) -> FlowResult:
        """Drift, the loss barrier, the gap to centralised training and SCAFFOLD's gain against width."""

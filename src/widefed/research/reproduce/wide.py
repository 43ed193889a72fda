"""The thesis' figures 3.2 to 3.4, and the success curve that their captions describe."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from widefed.report.digits import significant
from widefed.report.page import Section
from widefed.research.flow import theorems
from widefed.research.flow.result import RESULTS_TABLE
from widefed.research.flow.statistics import CONFIDENCE, SUCCESS_RISK, counts_agree
from widefed.research.flow.teacher_student import PUBLISHED, PUBLISHED_RUNS
from widefed.research.flow.teachers import ALIGNED_DEGREES
from widefed.research.reproduce.choices import Choice, Reading
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import Job, packaged_settings
from widefed.research.reproduce.ranges import with_ranges
from widefed.research.reproduce.verdicts import (
    MET,
    MISSED,
    OWN_CHECK,
    PUBLISHED_CLAIM,
    Claim,
    Findings,
    claims_table,
)

PATHS, CURVE, ORIGINAL = "paths", "success", "paths-original"
# The sizes in Bach and Chizat's figure.
ORIGINAL_SIZES = {"teacher": 4, "widths": [5, 20, 100, 1000]}
QUICK_ORIGINAL_SIZES = {"teacher": 4, "widths": [20]}
FIGURES = ("3.2", "3.3", "3.4")
# For the other two figures the thesis shows only the picture, and claims no loss.
ZERO_LOSS_FIGURE = "3.2"
CHOICES = (
    Choice(
        "Learning rate",
        "0.005, in a caption that also describes another experiment",
        "0.15/√teacher",
        {"caption": {"lr": 0.005}},
    ),
    Choice(
        "Teacher and start", "Not given", "Seed 0", {f"seed{seed}": {"seed": seed} for seed in range(1, 10)}
    ),
)
NOT_VARIED = "Not varied are the distribution of the teacher's weights, and the risk that counts as zero."


def jobs(quick: bool) -> Iterator[Job]:
    paths, curve = packaged_settings("wide-trajectories"), packaged_settings("wide-success")
    if quick:
        paths |= {"teacher": [9, 40, 190], "widths": [10, 50, 200], "steps": 500}
        curve |= {"widths": [9, 12, 20], "repeats": 5, "steps": 2000}
    for figure, teacher, width in zip(FIGURES, paths["teacher"], paths["widths"], strict=True):
        yield Job(f"{PATHS}-{figure}", paths | {"teacher": teacher, "widths": width}, "trajectories")
    yield Job(ORIGINAL, paths | (QUICK_ORIGINAL_SIZES if quick else ORIGINAL_SIZES), "trajectories")
    yield Job(CURVE, curve, "teacher-student")


def _path_claim(folder: ReproductionFolder, job: Job, figure: str) -> Claim:
    sizes = f"{job.settings['widths']:,} neurons learn a teacher of {job.settings['teacher']:,}"
    source = "After figure" if folder.record.quick else "Figure"
    kind = PUBLISHED_CLAIM if figure == ZERO_LOSS_FIGURE else OWN_CHECK
    claim = Claim(PATHS, f"{source} {figure}: {sizes}", "zero loss", kind=kind)
    if job.name not in folder.done:
        return claim
    first, *_, last = folder.read_table(job.name, RESULTS_TABLE)["risk"]
    return claim.judged(f"risk {significant(last)}, from {significant(first)}", last <= SUCCESS_RISK)


def _recovery_claim(folder: ReproductionFolder, job: Job) -> Claim:
    width = job.settings["widths"][-1]
    subject = f"Mass of {width:,} neurons within {ALIGNED_DEGREES}° of the teacher's directions"
    claim = Claim(ORIGINAL, subject, "most", kind=OWN_CHECK)
    if job.name not in folder.done:
        return claim
    share = folder.read_table(job.name, RESULTS_TABLE)["aligned"].iloc[-1]
    return claim.judged(f"{share:.0%}", share > 0.5)


def _pictures(
    folder: ReproductionFolder, job: Job, figure: str, name: str, caption: str
) -> dict[str, tuple[str, Callable[[], bytes]]]:
    """A job's figure under a new name. A job of an earlier release has no PDF."""
    paths = {extension: f"figures/{figure}.{extension}" for extension in ("svg", "png", "pdf")}
    return {
        f"{name}.{extension}": (caption, partial(folder.read_file, job.name, path))
        for extension, path in paths.items()
        if job.name in folder.done and (extension == "svg" or (folder.job_folder(job.name) / path).exists())
    }


def choices(job: Job) -> tuple[Choice, ...]:
    return CHOICES if job.name == f"{PATHS}-{ZERO_LOSS_FIGURE}" else ()


def readings(folder: ReproductionFolder, published: Job, job: Job) -> list[Reading]:
    risk = folder.read_table(job.name, RESULTS_TABLE)["risk"].iloc[-1]
    claim = _path_claim(folder, published, ZERO_LOSS_FIGURE).judged(significant(risk), risk <= SUCCESS_RISK)
    return [Reading(replace(claim, topic="final risk"), SUCCESS_RISK, risk)]


def _curve_claims(folder: ReproductionFolder, job: Job) -> Iterator[Claim]:
    results = folder.read_table(job.name, RESULTS_TABLE) if job.name in folder.done else None
    for width in job.settings["widths"]:
        claim = Claim(CURVE, f"Successes at width {width}", f"{PUBLISHED[width]} of {PUBLISHED_RUNS}")
        if results is not None:
            risks = results.loc[results["width"] == width, "risk"]
            count = int((risks <= SUCCESS_RISK).sum())
            agrees = counts_agree(count, len(risks), PUBLISHED[width], PUBLISHED_RUNS)
            claim = claim.judged(f"{count} of {len(risks)}", agrees)
        yield claim


def findings(folder: ReproductionFolder) -> Findings:
    *paths, original, curve = folder.jobs
    claims = [_path_claim(folder, job, figure) for job, figure in zip(paths, FIGURES, strict=True)]
    claims.append(_recovery_claim(folder, original))
    claims += _curve_claims(folder, curve)
    claims = [claim.not_judged() if folder.record.quick else claim for claim in claims]

    def sections() -> Iterator[Section]:
        pictures: dict[str, tuple[str, Callable[[], bytes]]] = {}
        for job, figure in zip(paths, FIGURES, strict=True):
            pictures |= _pictures(folder, job, "trajectories_1", job.name, f"Figure {figure}")
        yield Section(
            "Neurons' paths",
            "A neuron is drawn at |a|·w on a tanh radial scale. The thesis' captions give these sizes with "
            "d = 100, but such a picture needs d = 2, as in the original. Zero loss is met at a risk of "
            f"{SUCCESS_RISK:g} or less, in the one run that is drawn. The thesis claims it only for figure "
            f"{ZERO_LOSS_FIGURE}, and allows that a run may get stuck.",
            table=claims_table(claims, PATHS),
            wide=True,
            pictures=pictures,
            statements=[theorems.GLOBAL_CONVERGENCE],
        )
        pictures = {}
        for number, width in enumerate(original.settings["widths"], 1):
            pictures |= _pictures(
                folder, original, f"trajectories_{number}", f"{ORIGINAL}-{width}", f"{width:,} neurons"
            )
        yield Section(
            "The teacher's directions",
            "These are Bach and Chizat's sizes. The teacher is our own, with its four neurons spread apart.",
            pictures=pictures,
        )
        yield Section(
            "Success against width",
            f"Ten teacher neurons in 100 dimensions. A run succeeds at a risk of {SUCCESS_RISK:g}, and a "
            "count is met unless Fisher's exact test tells it from the published one at the "
            f"{1 - CONFIDENCE:.0%} level. The learning rates are those of Bach and Chizat's code, 0.005 for "
            "a and 0.5 for w. Their text, and the thesis', give 0.005 for both.",
            table=claims_table(claims, CURVE),
            wide=True,
            pictures=_pictures(folder, curve, "success", "success", "Share of runs that succeed")
            | _pictures(folder, curve, "risk", "risk", "Final risk of each run"),
            statements=[theorems.SIGN_COUNTING],
        )

    finding = ""
    if judged := [
        each.verdict == MET for each in claims if each.topic == CURVE and each.verdict in (MET, MISSED)
    ]:
        finding = (
            f"How often a student learns its teacher agrees with Bach and Chizat's count at {sum(judged)} of "
            f"{len(judged)} widths."
        )
    return with_ranges(folder, Findings(claims, sections, finding=finding), NOT_VARIED)

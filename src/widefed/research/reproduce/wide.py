"""The thesis' figures 3.2 to 3.4, and the success curve that their captions describe."""

from collections.abc import Iterator

from widefed.report.page import Section
from widefed.research.flow.common import CONFIDENCE, SUCCESS, differ_by_chance
from widefed.research.flow.result import RESULTS_TABLE
from widefed.research.flow.teacher_student import PUBLISHED, PUBLISHED_RUNS
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import Job, packaged
from widefed.research.reproduce.verdicts import OWN_CHECK, PUBLISHED_CLAIM, Claim, Findings, claims_table

PATHS, CURVE = "paths", "success"
FIGURES = ("3.2", "3.3", "3.4")
# Of the other two, the thesis shows only the picture.
CLAIMS_ZERO_LOSS = "3.2"


def jobs(quick: bool) -> Iterator[Job]:
    paths, curve = packaged("wide-trajectories"), packaged("wide-success")
    if quick:
        paths |= {"teacher": [9, 40, 190], "widths": [10, 50, 200], "steps": 500}
        curve |= {"widths": [9, 12, 20], "repeats": 5, "steps": 2000}
    for figure, teacher, width in zip(FIGURES, paths["teacher"], paths["widths"], strict=True):
        yield Job(f"{PATHS}-{figure}", paths | {"teacher": teacher, "widths": width}, "trajectories")
    yield Job(CURVE, curve, "teacher-student")


def _path_claim(shelf: ReproductionFolder, job: Job, figure: str) -> Claim:
    sizes = f"{job.settings['widths']:,} neurons learn a teacher of {job.settings['teacher']:,}"
    claim = Claim(
        PATHS,
        f"{'After figure' if shelf.record.quick else 'Figure'} {figure}: {sizes}",
        "zero loss",
        kind=PUBLISHED_CLAIM if figure == CLAIMS_ZERO_LOSS else OWN_CHECK,
    )
    if not shelf.has(job.name):
        return claim
    first, *_, last = shelf.table(job.name, RESULTS_TABLE)["risk"]
    return claim.judged(f"risk {last:.2g}, from {first:.3g}", last <= SUCCESS)


def _curve_claims(shelf: ReproductionFolder, job: Job) -> Iterator[Claim]:
    results = shelf.table(job.name, RESULTS_TABLE) if shelf.has(job.name) else None
    for width in job.settings["widths"]:
        claim = Claim(CURVE, f"Successes at width {width}", f"{PUBLISHED[width]} of {PUBLISHED_RUNS}")
        if results is not None:
            risks = results.loc[results["width"] == width, "risk"]
            count = int((risks <= SUCCESS).sum())
            agrees = differ_by_chance(count, len(risks), PUBLISHED[width], PUBLISHED_RUNS)
            claim = claim.judged(f"{count} of {len(risks)}", agrees)
        yield claim


def findings(shelf: ReproductionFolder) -> Findings:
    *paths, curve = shelf.jobs
    claims = [_path_claim(shelf, job, figure) for job, figure in zip(paths, FIGURES, strict=True)]
    claims += _curve_claims(shelf, curve)
    claims = [claim.unjudged() if shelf.record.quick else claim for claim in claims]

    def sections() -> Iterator[Section]:
        yield Section(
            "Neurons' paths",
            "A neuron is drawn at |a|·w on a tanh radial scale. The thesis' captions give these sizes with "
            "d = 100, but such a picture needs d = 2, as in the original. Zero loss is met at a risk of "
            f"{SUCCESS:g} or less, in the one run that is drawn. The thesis claims it only for figure "
            f"{CLAIMS_ZERO_LOSS}, and allows that a run may get stuck.",
            table=claims_table(claims, PATHS),
            wide=True,
            pictures={
                f"{job.name}.png": (f"Figure {figure}", shelf.picture(job.name, "trajectories_1.png"))
                for job, figure in zip(paths, FIGURES, strict=True)
                if shelf.has(job.name)
            },
        )
        captions = {"success.svg": "Share of runs that succeed", "risk.svg": "Final risk of each run"}
        yield Section(
            "Success against width",
            f"Ten teacher neurons in 100 dimensions. A run succeeds at a risk of {SUCCESS:g}, and a count is "
            f"met unless Fisher's exact test tells it from the published one at the {1 - CONFIDENCE:.0%} "
            "level. The rates are those of Bach and Chizat's code, 0.005 for a and 0.5 for w. Their text, "
            "and the thesis', give 0.005 for both.",
            table=claims_table(claims, CURVE),
            wide=True,
            pictures={
                name: (caption, shelf.picture(curve.name, name))
                for name, caption in captions.items()
                if shelf.has(curve.name)
            },
        )

    return Findings(claims, sections)

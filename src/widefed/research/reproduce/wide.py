"""The thesis' figures 3.2 to 3.4, and the success curve that their captions describe."""

from collections.abc import Iterator

from widefed.report.page import Section
from widefed.research.flow.result import RESULTS_TABLE
from widefed.research.flow.statistics import CONFIDENCE, SUCCESS_RISK, counts_agree
from widefed.research.flow.teacher_student import PUBLISHED, PUBLISHED_RUNS
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import Job, packaged_settings
from widefed.research.reproduce.verdicts import OWN_CHECK, PUBLISHED_CLAIM, Claim, Findings, claims_table

PATHS, CURVE = "paths", "success"
FIGURES = ("3.2", "3.3", "3.4")
# For the other two figures the thesis shows only the picture, and claims no loss.
ZERO_LOSS_FIGURE = "3.2"


def jobs(quick: bool) -> Iterator[Job]:
    paths, curve = packaged_settings("wide-trajectories"), packaged_settings("wide-success")
    if quick:
        paths |= {"teacher": [9, 40, 190], "widths": [10, 50, 200], "steps": 500}
        curve |= {"widths": [9, 12, 20], "repeats": 5, "steps": 2000}
    for figure, teacher, width in zip(FIGURES, paths["teacher"], paths["widths"], strict=True):
        yield Job(f"{PATHS}-{figure}", paths | {"teacher": teacher, "widths": width}, "trajectories")
    yield Job(CURVE, curve, "teacher-student")


def _path_claim(folder: ReproductionFolder, job: Job, figure: str) -> Claim:
    sizes = f"{job.settings['widths']:,} neurons learn a teacher of {job.settings['teacher']:,}"
    source = "After figure" if folder.record.quick else "Figure"
    kind = PUBLISHED_CLAIM if figure == ZERO_LOSS_FIGURE else OWN_CHECK
    claim = Claim(PATHS, f"{source} {figure}: {sizes}", "zero loss", kind=kind)
    if job.name not in folder.done:
        return claim
    first, *_, last = folder.read_table(job.name, RESULTS_TABLE)["risk"]
    return claim.judged(f"risk {last:.2g}, from {first:.3g}", last <= SUCCESS_RISK)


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
    *paths, curve = folder.jobs
    claims = [_path_claim(folder, job, figure) for job, figure in zip(paths, FIGURES, strict=True)]
    claims += _curve_claims(folder, curve)
    claims = [claim.not_judged() if folder.record.quick else claim for claim in claims]

    def sections() -> Iterator[Section]:
        pictures = {}
        for job, figure in zip(paths, FIGURES, strict=True):
            if job.name in folder.done:
                picture = folder.read_file(job.name, "figures/trajectories_1.png")
                pictures[f"{job.name}.png"] = f"Figure {figure}", picture
        yield Section(
            "Neurons' paths",
            "A neuron is drawn at |a|·w on a tanh radial scale. The thesis' captions give these sizes with "
            "d = 100, but such a picture needs d = 2, as in the original. Zero loss is met at a risk of "
            f"{SUCCESS_RISK:g} or less, in the one run that is drawn. The thesis claims it only for figure "
            f"{ZERO_LOSS_FIGURE}, and allows that a run may get stuck.",
            table=claims_table(claims, PATHS),
            wide=True,
            pictures=pictures,
        )
        captions = {"success.svg": "Share of runs that succeed", "risk.svg": "Final risk of each run"}
        yield Section(
            "Success against width",
            f"Ten teacher neurons in 100 dimensions. A run succeeds at a risk of {SUCCESS_RISK:g}, and a "
            "count is met unless Fisher's exact test tells it from the published one at the "
            f"{1 - CONFIDENCE:.0%} level. The learning rates are those of Bach and Chizat's code, 0.005 for "
            "a and 0.5 for w. Their text, and the thesis', give 0.005 for both.",
            table=claims_table(claims, CURVE),
            wide=True,
            pictures={
                name: (caption, folder.read_file(curve.name, f"figures/{name}"))
                for name, caption in captions.items()
                if curve.name in folder.done
            },
        )

    return Findings(claims, sections)

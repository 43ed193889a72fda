"""What the training commands share: a folder for the results, a progress bar, and the final message."""

import secrets
import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from widefed.callbacks.progress_bar import ProgressBar
from widefed.errors import Diverged, InputError, RankLost, RunError, one_line, printable
from widefed.imports import importing
from widefed.io import folder as files
from widefed.launch import find_launch

if TYPE_CHECKING:
    from widefed.cli.study_summary import StudyResult
    from widefed.report.result import Result

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def timestamped_folder() -> Path:
    return Path("runs") / f"{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(2)}"


def _from_first_rank(folder: Path | None) -> Any:
    """Wait until all ranks get here, and return rank 0's argument."""
    if not find_launch():
        return folder
    from widefed.ranks import launched

    return launched().gather(folder)[0]


def is_first_rank() -> bool:
    launch = find_launch()
    return launch is None or launch.rank == 0


def start_job(
    function: "Callable[..., Result | StudyResult]", /, *args: Any, out: Path | None, **keywords: Any
) -> int:
    """Call a function of the API as a job. Its results go to `out`, or to a new folder under runs/."""
    folder = out or _from_first_rank(timestamped_folder())
    return run_job(folder, lambda progress: function(*args, out=folder, progress=progress, **keywords))


def run_job(folder: Path, job: "Callable[[ProgressBar], Result | StudyResult]") -> int:
    """Run `job` under a progress bar, print its summary or why it stopped, and return the exit status."""
    with importing():
        from torch import OutOfMemoryError

        from widefed.cli.summary import print_summary
        from widefed.models.imported import user_code_location

    try:
        with ProgressBar(log=True) as progress:
            result = job(progress)
    except OutOfMemoryError as error:
        raise RunError("The GPU ran out of memory. Free some, or lower chunk_size or batch_size.") from error
    except RankLost as error:
        raise RankLost(f"{error}{_resume_hint(folder)}") from error
    except Diverged as error:
        print_error(f"{error}{_advise_hint(folder)}" if error.result else str(error))
        return FAILED
    except KeyboardInterrupt:
        if not files.holds_a_run(folder):
            raise
        cause = "Interrupted."
        if launch := find_launch():
            cause = f"Rank {launch.rank} was stopped, by you or because another ended."
        print_error(f"{cause}{_resume_hint(folder)}", this_rank_only=True)
        return INTERRUPTED
    except (InputError, RunError):
        raise
    except Exception as error:
        if not (place := user_code_location(error)):
            raise
        raise RunError(f"Your code failed at {place} ({one_line(error)}).{_resume_hint(folder)}") from error
    if is_first_rank():
        print_summary(result, folder)
    return DONE


def _resume_hint(folder: Path) -> str:
    return f" To continue: widefed resume {shlex.quote(str(folder))}" if files.holds_a_run(folder) else ""


def _advise_hint(folder: Path) -> str:
    if not (page := folder / files.REPORT).exists():
        return f" Results so far: {folder}"
    command = f"widefed advise {shlex.quote(str(folder))}"
    return f" Results so far: {page} To find a learning rate that trains: {command}"


def print_error(message: str, this_rank_only: bool = False) -> None:
    """An error that all ranks share is printed by the first.

    The others wait for it, because a launcher ends the job as soon as one rank exits.
    """
    if find_launch():
        from widefed.ranks import is_connected

        this_rank_only = this_rank_only or not is_connected()
    if this_rank_only or is_first_rank():
        Console(stderr=True, soft_wrap=True).print(Text(printable(message), style="red"))
    if not this_rank_only:
        with suppress(RankLost):
            _from_first_rank(None)

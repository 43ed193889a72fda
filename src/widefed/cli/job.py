"""What every command that computes does around its work: a folder, a progress bar, and the last word."""

import secrets
import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.text import Text

from widefed.errors import Diverged, InputError, RankLost, RunError, one_line, printable
from widefed.io import folder as files
from widefed.launch import find_launch

if TYPE_CHECKING:
    from widefed.cli.summary import Outcome
    from widefed.reporter import Reporter

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130

T = TypeVar("T")


def own_new_folder() -> Path:
    return Path("runs") / f"{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(2)}"


def new_folder() -> Path:
    return _agreed(own_new_folder())


def _agreed(value: T) -> T:
    """The lead's, once all ranks have got this far."""
    if not find_launch():
        return value
    from widefed.ranks import launched

    return launched().gather(value)[0]


def leads() -> bool:
    launch = find_launch()
    return launch is None or launch.rank == 0


def run_job(folder: Path, training: "Callable[[Reporter], Outcome]") -> int:
    from torch import OutOfMemoryError

    from widefed.callbacks.progress_bar import ProgressBar
    from widefed.cli.summary import print_summary
    from widefed.models.imported import place_in_users_code

    try:
        with ProgressBar(log=True) as display:
            result = training(display)
    except OutOfMemoryError as error:
        raise RunError("The GPU ran out of memory. Free some, or lower chunk_size or batch_size.") from error
    except RankLost as error:
        raise RankLost(f"{error}{_how_to_go_on(folder)}") from error
    except Diverged as error:
        page = folder / files.REPORT
        advice = f" For a rate that trains: widefed advise {shlex.quote(str(folder))}"
        so_far = f" Results so far: {page}{advice}" if page.exists() else f" Results so far: {folder}"
        complain(f"{error}{so_far * bool(error.result)}")
        return FAILED
    except KeyboardInterrupt:
        if not files.holds_a_run(folder):
            raise
        launch = find_launch()
        cause = (
            f"Rank {launch.rank} was stopped, by you or because another ended." if launch else "Interrupted."
        )
        complain(f"{cause}{_how_to_go_on(folder)}", alone=True)
        return INTERRUPTED
    except (InputError, RunError):
        raise
    except Exception as error:
        if not (place := place_in_users_code(error)):
            raise
        raise RunError(f"Your code failed at {place} ({one_line(error)}).{_how_to_go_on(folder)}") from error
    if leads():
        print_summary(result, folder)
    return DONE


def _how_to_go_on(folder: Path) -> str:
    return f" To go on: widefed resume {shlex.quote(str(folder))}" * files.holds_a_run(folder)


def complain(message: str, alone: bool = False) -> None:
    """What all ranks know is said once.

    The others wait, since a launcher ends the job with its first exit.
    """
    if find_launch():
        from widefed.ranks import have_met

        alone = alone or not have_met()
    if alone or leads():
        Console(stderr=True, soft_wrap=True).print(Text(printable(message), style="red"))
    if not alone:
        with suppress(RankLost):
            _agreed(None)

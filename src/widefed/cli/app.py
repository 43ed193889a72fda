"""The entry point, which turns errors into a message and an exit status."""

import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError, UnknownOptionError

from widefed.cli.commands import app
from widefed.cli.console import spell_out_missing_characters
from widefed.cli.job import BAD_INPUT, DONE, FAILED, INTERRUPTED, print_error
from widefed.errors import InputError, RankLost, RunError, one_line, unknown
from widefed.imports import freeze_imported_objects
from widefed.interrupts import interruptible


def execute(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    spell_out_missing_characters()
    try:
        with interruptible():
            status = app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
        return status or DONE
    except UnknownOptionError as error:
        print_error(f"Error: {_with_nearest_options(error)}")
        return BAD_INPUT
    except (CycloptsError, InputError) as error:
        print_error(f"Error: {error}")
        return BAD_INPUT
    except RunError as error:
        print_error(f"Error: {error}", this_rank_only=isinstance(error, RankLost))
        return FAILED
    except (MemoryError, OSError) as error:
        print_error(f"Error: {one_line(error)}.")
        return FAILED
    except KeyboardInterrupt:
        print_error("Interrupted.", this_rank_only=True)
        return INTERRUPTED


def _with_nearest_options(error: UnknownOptionError) -> Exception:
    given = (error.token.keyword or error.token.value).partition("=")[0]
    options = {
        each.name: each.parameter.help or "" for each in error.argument_collection if each.name[:2] == "--"
    }
    return unknown("option", given, options, options) if given[:2] == "--" else error


def main() -> None:
    # Schedulers send SIGTERM before they kill, which leaves time for a checkpoint.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    freeze_imported_objects()
    sys.exit(execute(sys.argv[1:]))

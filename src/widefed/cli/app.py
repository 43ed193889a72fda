"""The entry point, and the exit statuses."""

import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from widefed.cli.commands import app
from widefed.cli.console import spell_out_missing_characters
from widefed.cli.job import BAD_INPUT, DONE, FAILED, INTERRUPTED, complain
from widefed.errors import InputError, RankLost, RunError, one_line
from widefed.interrupts import interruptible


def execute(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    spell_out_missing_characters()
    try:
        with interruptible():
            status = app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
        return status or DONE
    except (CycloptsError, InputError) as error:
        complain(f"Error: {error}")
        return BAD_INPUT
    except RunError as error:
        complain(f"Error: {error}", alone=isinstance(error, RankLost))
        return FAILED
    except (MemoryError, OSError) as error:
        complain(f"Error: {one_line(error)}.")
        return FAILED
    except KeyboardInterrupt:
        complain("Interrupted.", alone=True)
        return INTERRUPTED


def main() -> None:
    # Schedulers send SIGTERM before they kill, which leaves time for a checkpoint.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(execute(sys.argv[1:]))

"""The methods that every result has for notebooks and scripts. This module loads without matplotlib."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from widefed.report.page import Report


class Displayable:
    """A result that shows parts of its report, without writing any file."""

    folder: Path | None

    def plot(self, name: str | None = None) -> "Figure":
        """Draw the main figure of this result's report, or the one that has this name.

        A notebook shows the figure when it is a cell's last expression. In a script, call its `savefig`, or
        its `show` to open a window. pyplot does not keep the figure, so there is nothing to close.

        Args:
            name: The name of a file in the report's figures/ folder, such as "loss".

        Raises:
            InputError: The report has no such figure. The message lists those that it has.
        """
        from widefed.report.plotting import plot

        return plot(self._report(), name)

    def _repr_html_(self) -> str:
        from widefed.report.fragment import fragment

        return fragment(self._report())

    def _report(self) -> "Report":
        """Import the report's module inside this method, because plotting is slow to import."""
        raise NotImplementedError

    def _repr_with(self, finding: str) -> str:
        folder = f", folder={str(self.folder)!r}" if self.folder else ""
        return f"{type(self).__name__}({finding!r}{folder})"

    @classmethod
    def of(cls, record: Any) -> Self:
        """The result with the same fields as `record`, an instance of the dataclass that it extends."""
        return cls(**{each.name: getattr(record, each.name) for each in fields(record)})

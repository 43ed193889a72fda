"""Downloading one published file, which is kept only if its checksum is right."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pooch

from widefed.errors import InputError, one_line

STALL_SECONDS = 30.0

# Called with the file's name, the bytes received, and the bytes expected (0 if unknown).
OnDownload = Callable[[str, int, int], None]


@dataclass
class _Progress:
    """The part of tqdm's interface that pooch drives."""

    name: str
    report: OnDownload
    total: int = 0
    received: int = 0

    def update(self, count: int) -> None:
        self.received += count
        self.report(self.name, self.received, self.total)

    def reset(self) -> None:
        self.received = 0

    def close(self) -> None:
        pass


def download(url: str, md5: str, destination: Path, report: OnDownload) -> None:
    progress = _Progress(destination.name, report)
    downloader = pooch.HTTPDownloader(progressbar=progress, chunk_size=1 << 16, timeout=STALL_SECONDS)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, f"md5:{md5}", destination.name, destination.parent, downloader=downloader)
    except OSError as error:  # The errors of `requests` are OSErrors too.
        cause = one_line(error)
    except ValueError:
        cause = "the checksum differs from the published file's"
    else:
        return
    raise InputError(
        f"Could not download {url} ({cause}). Copy the data set's files by hand into "
        f"{destination.parent}, or set WIDEFED_DATA to a folder that holds {destination.parent.name}/."
    )

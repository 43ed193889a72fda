"""Published files. A download is kept only if its checksum is right."""

import logging
import tarfile
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from widefed.data.reading import reading_as
from widefed.errors import InputError, one_line

# It imports tqdm, which asks a notebook for ipywidgets, although none of its bars is shown.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")
    import pooch

STALL_SECONDS = 30.0
DAMAGED_REMEDY = "Delete it to download it again, or replace it with an intact copy."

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


@dataclass(frozen=True)
class Published:
    url: str
    checksum: str  # As in md5:0123…

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def located(self, folder: Path, report: OnDownload) -> Path:
        """The file in `folder`, which is downloaded unless it is there."""
        path = folder / self.name
        if not path.is_file():
            _download(self.url, self.checksum, path, report)
        return path

    def verified(self, folder: Path, report: OnDownload) -> Path:
        """Like `located`, but a file that was there already is checked too."""
        path = self.located(folder, report)
        algorithm, _, expected = self.checksum.partition(":")
        with reading_as("an archive", path):
            if pooch.file_hash(path, algorithm) != expected:
                raise differs_from_published(path)
        return path


def differs_from_published(path: Path) -> InputError:
    return InputError(f"{path} is damaged: its checksum differs from the published file's. {DAMAGED_REMEDY}")


def members_of(archive: Path, names: Collection[str]) -> Iterator[tuple[str, IO[bytes]]]:
    """The files of these names in a tar archive, in its order and from any folder. None is extracted."""
    missing = set(names)
    with reading_as("an archive", archive, tarfile.TarError), tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            if name in missing and member.isfile() and (file := tar.extractfile(member)):
                missing.remove(name)
                yield name, file
    if missing:
        raise InputError(f"{archive} has no file {min(missing)}. {DAMAGED_REMEDY}")


def _download(url: str, checksum: str, destination: Path, report: OnDownload) -> None:
    progress = _Progress(destination.name, report)
    downloader = pooch.HTTPDownloader(progressbar=progress, chunk_size=1 << 16, timeout=STALL_SECONDS)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, checksum, destination.name, destination.parent, downloader=downloader)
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

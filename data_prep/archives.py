"""Go through the images and the tables of a zip or tar archive."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from .file_names import wanted_name
from .images import MAX_FILE_BYTES

DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error),
    *(EOFError, RuntimeError),  # zipfile raises the second for a password.
)


def members(archive: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """(name, length, open file) of each image and table in a zip or tar archive."""
    if tarfile.is_tarfile(archive):
        with tarfile.open(fileobj=archive) as tar:
            for entry in tar:
                if entry.isdir() or not (name := wanted_name(entry.name)):
                    continue
                try:
                    member = tar.extractfile(entry)
                except KeyError as error:
                    raise tarfile.TarError(f"{name} links to a file outside it") from error
                if member:
                    length = entry.size if entry.isfile() else len(member.read(MAX_FILE_BYTES + 1))
                    member.seek(0)
                    yield name, length, member
            # tarfile takes a damaged header for the end. Reading on also checks gzip's checksum.
            rest = tar.fileobj.read(2**24)
            if not rest or any(rest):
                raise tarfile.TarError("it is damaged or cut short")
        return
    with zipfile.ZipFile(archive) as zipped:
        for info in zipped.infolist():
            if not info.is_dir() and (name := wanted_name(info.filename)):
                with zipped.open(info) as member:
                    yield name, info.file_size, member

"""List the images and the tables of a folder or an archive, or the images that a table names."""

import os
import posixpath
import shutil
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from .archives import DAMAGE, members
from .errors import UserError, first_line
from .file_names import is_data, is_hidden, is_wanted, printable_name, wanted_name
from .files import Place, on_disk
from .images import MAX_FILE_BYTES, looks_like_image
from .label_tables import listed_paths
from .parquet import image_rows, looks_like_parquet
from .progress import Event, Report
from .s3 import S3Path
from .schema import fingerprint
from .tables import looks_like_table

MAX_EXPANSION = 200
"""Image archives barely compress; one that grows by more than this, past 1 GiB, is refused."""
_ALWAYS_ALLOWED = 2**30
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")


class SourceFile(NamedTuple):
    """The bytes of one image or table: `length` of them, from `offset` in `file`."""

    name: str
    """The path within the source, with forward slashes."""
    file: str
    offset: int
    length: int
    label: str = ""
    """This and the next two are those of a Parquet file's row."""
    group: str = ""
    part: str = ""

    @classmethod
    def of(cls, file: Place, name: str) -> "SourceFile":
        length = file.stat().st_size if isinstance(file, Path) else file.files()[""][0]
        return cls(name, str(file), 0, length)

    @property
    def on_s3(self) -> bool:
        return self.file.startswith("s3://")

    def read(self) -> bytes:
        if self.on_s3:
            return S3Path(self.file.removeprefix("s3://")).read_bytes()
        with Path(self.file).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)

    def buffer(self) -> Any:
        """The same bytes, which stay on disk if they are there."""
        if self.on_s3 or not self.length:
            return self.read()
        with pa.memory_map(self.file) as mapped:
            return mapped.read_buffer().slice(self.offset, self.length)


def is_table(source: Place) -> bool:
    return looks_like_table(source.name) and source.is_file()


def signature(source: Place, alone: bool = False) -> str:
    """A hash that changes when an image or a table is added, removed, renamed or rewritten.

    With `alone`, a table names no images.
    """
    if isinstance(source, S3Path):
        return fingerprint(source.files() if alone else _objects(source)[1])
    lists = source.is_dir() or (is_table(source) and not alone)
    found = _on_disk(source) if lists else [(source.name, str(source))]
    # The change time gives away a rewrite that restored the modification time.
    stats = ((name, _stat(file)) for name, file in found)
    return fingerprint(sorted((n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats))


def is_source(file: Place) -> bool:
    """Whether it may hold many images, and is not meant to be one."""
    return file.is_dir() or file.name.lower().endswith(_ARCHIVES) or is_data(file.name)


def list_files(source: Place, spool: Path, report: Report) -> list[SourceFile]:
    """Find the images and the tables in `source`.

    A compressed tar can only be read in order, so an archive's images are copied end to end into
    the one file `spool`, where workers can seek. No member's name is ever used as a path. The
    images of a Parquet file are copied there too.
    """
    with spool.open("wb") as out:
        found = _files(source, out, report)
        tables = [file for file in found if looks_like_parquet(file.name)]
        found = [file for file in found if not looks_like_parquet(file.name)]
        out.flush()
        limit = out.tell() + _limit(sum(table.length for table in tables))
        for table in sorted(tables):
            for name, content, *about in image_rows(table.buffer(), table.name):
                _check_expansion(source, out.tell() + len(content), limit)
                found.append(SourceFile(name, out.name, out.tell(), len(content), *about))
                out.write(content)
    return found


def _limit(size: int) -> int:
    return max(_ALWAYS_ALLOWED, MAX_EXPANSION * size)


def _check_expansion(source: Place, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"{source} expands to over {MAX_EXPANSION} times its size. "
            "If that is expected, unpack it and give the folder."
        )


def _files(source: Place, out: IO[bytes], report: Report) -> list[SourceFile]:
    if source.is_dir() or is_table(source):
        if isinstance(source, Path):
            return [SourceFile(n, file, 0, _stat(file).st_size) for n, file in _on_disk(source)]
        folder, objects = _objects(source)
        listed = ((wanted_name(key), key, size) for key, (size, _) in objects.items())
        return [SourceFile(name, str(folder / key), 0, size) for name, key, size in listed if name]
    if looks_like_parquet(source.name):
        return [SourceFile.of(source, source.name)]
    images, expanded = [], 0
    try:
        with on_disk(source) as copy, copy.open("rb") as archive:
            size = copy.stat().st_size
            for name, length, member in members(archive):
                images.append(SourceFile(name, out.name, out.tell(), length))
                # One that is passed over counts too, since a tar must still inflate it.
                _check_expansion(source, expanded := expanded + length, _limit(size))
                if length > MAX_FILE_BYTES and not looks_like_parquet(name):
                    continue  # The decoder lists it as skipped.
                shutil.copyfileobj(member, out)
                if len(images) % 1000 == 0:
                    report(Event("read archive", min(archive.tell(), size - 1), size))
    except DAMAGE as error:
        raise UserError(
            f"{source} is not a readable zip or tar archive ({first_line(error)}). "
            "Give a complete archive without a password, or a folder of class folders."
        ) from error
    report(Event("read archive", size, size))
    return images


def _named_by(table: Place) -> set[str]:
    """The paths of its images, from its folder."""
    paths = (entry.path for entry in listed_paths(table.read_bytes(), table.name))
    return {posixpath.normpath(path) for path in paths if looks_like_image(path)}


def _on_disk(source: Path) -> list[tuple[str, str]]:
    if source.is_dir():
        return _walk(source)
    files = ((name, source.parent / name) for name in sorted(_named_by(source)))
    found = [(name, str(file)) for name, file in files if file.is_file()]
    # If its paths lead nowhere, they are ids or the ends of paths.
    found = found or [pair for pair in _walk(source.parent) if looks_like_image(pair[0])]
    return [(source.name, str(source)), *found]


def _objects(source: S3Path) -> tuple[S3Path, dict[str, tuple[int, str]]]:
    """The folder that the source's keys start from, and each one's size and ETag."""
    if not is_table(source):
        return source, {k: v for k, v in source.files().items() if not k or wanted_name(k)}
    folder, named = S3Path(posixpath.dirname(source.key)), _named_by(source)
    objects = folder.files()
    keys = named & objects.keys() or set(filter(looks_like_image, objects))
    return folder, {key: objects[key] for key in (source.name, *keys)}


def _stat(file: str) -> os.stat_result:
    """Of a link's target; of the link itself if it is broken, which the decoder then reports."""
    return os.stat(file, follow_symlinks=os.path.exists(file))  # noqa: PTH110, PTH116


def _walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> list[tuple[str, str]]:
    """(name, file) of each image and table, through symbolic links but not round a loop of them."""
    real, found = folder.resolve(), []
    if real in above:
        return []
    for entry in list(os.scandir(folder)):
        if is_hidden(entry.name):
            continue
        name = prefix + printable_name(entry.name)
        if entry.is_dir():
            found += _walk(Path(entry.path), f"{name}/", (*above, real))
        elif is_wanted(name):
            found.append((name, entry.path))
    return found

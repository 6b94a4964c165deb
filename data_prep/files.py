"""Where metashot keeps files, on disk or on S3, and writes that either finish or leave nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock

from .errors import Unavailable, UserError
from .s3 import S3Path
from .schema import fingerprint

Place = Path | S3Path
AnyPlace = TypeVar("AnyPlace", bound=Place)
_DEFAULT_HOME = "~/.metashot"


def expanded(path: str | Path) -> Path:
    """pathlib's own would raise for ~birds/robin, where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def place(text: str | Place) -> Place:
    """An absolute path, or an s3:// URL."""
    scheme, is_url, rest = str(text).partition("://")
    if not is_url:
        return expanded(scheme).resolve()
    # A URL ends up in recipes, logs and MLflow, so these messages do not repeat it.
    if ("@" in rest and ":" in rest.rpartition("@")[0]) or "?" in rest:
        raise UserError(
            "A URL must hold no credentials or query. Use the AWS variables, a profile or a role."
        )
    if scheme.lower() != "s3" or not rest.strip("/"):
        raise UserError(f"A {scheme}:// URL cannot be used. Give a path, or s3://BUCKET/PATH.")
    return S3Path("/".join(part for part in rest.split("/") if part))


def checked_path(text: str) -> str:
    """As a recipe should hold it: without credentials, and without Windows's backslashes."""
    place(text)
    return text.replace("\\", "/") if "\\" in text and not Path(text).exists() else text


def home() -> Place:
    """The folder for stores, features and runs. Every node of a cluster must see it."""
    return place(os.environ.get("METASHOT_HOME") or _DEFAULT_HOME)


def local_home() -> Path:
    """This node's own folder, for downloads, copies of S3 files and the default database."""
    chosen, shared = os.environ.get("METASHOT_LOCAL"), home()
    if not chosen and isinstance(shared, Path):
        return shared
    return expanded(chosen or _DEFAULT_HOME).resolve()


def _beside(target: Path, suffix: str) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.{suffix}")


def locked(target: Place) -> FileLock:
    """Keep other processes from writing `target`. For S3, only those on this node."""
    if isinstance(target, S3Path):
        target = local_home() / "locks" / fingerprint(str(target))
    return FileLock(_beside(target, "lock"))


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder on the disk of `local_home`, since /tmp is often small."""
    (parent := local_home() / "scratch").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


@contextmanager
def on_disk(source: Place) -> Iterator[Path]:
    """A file or folder as it is, or a temporary copy of it from S3."""
    if isinstance(source, Path):
        yield source
        return
    with scratch() as folder:
        copy = folder / source.name
        for name in source.files() or [""]:
            if ".." not in Path(name).parts and not name.startswith("/"):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name if name else source).download(copy / name)
        yield copy


@contextmanager
def staged_file(target: Place) -> Iterator[Path]:
    """Yield a path to write; on success it replaces `target` in one step."""
    if isinstance(target, S3Path):
        with scratch() as folder:
            yield folder / target.name
            target.upload(folder / target.name)
        return
    staging = _beside(target, "partial")
    try:
        yield staging
        with staging.open("rb+") as file:
            os.fsync(file.fileno())
        staging.replace(target)
    finally:
        staging.unlink(missing_ok=True)


def write_file(target: Place, content: str | bytes | memoryview) -> None:
    try:
        with staged_file(target) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise Unavailable(
            f"Could not write {target} ({error.strerror or error}). Earlier files are intact."
        ) from error


@contextmanager
def staged_folder(target: AnyPlace) -> Iterator[AnyPlace]:
    """Yield a folder to fill; on success it takes the place of `target`.

    The caller must be the only writer. What a killed writer left behind is cleared first. S3
    cannot rename, so there the folder is `target` itself: write last the file that readers open
    first.
    """
    if not isinstance(target, Path):
        yield target
        return
    if Path.cwd().is_relative_to(target):
        raise UserError(
            f"{target} is replaced as a whole, and you are working in it. Run the command from "
            "the folder above, or choose a new folder inside."
        )
    staging, outdated = _beside(target, "partial"), _beside(target, "outdated")

    def clear() -> None:
        if outdated.exists() and not target.exists():  # It was stopped between the two renames.
            outdated.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(outdated, ignore_errors=True)

    clear()
    staging.mkdir()
    try:
        yield cast(AnyPlace, staging)
        if target.exists():
            target.rename(outdated)
        staging.rename(target)
    finally:
        clear()

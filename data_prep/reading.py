"""The one reader behind `prepare`, `run` and `predict`: a source's images, and their classes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from .errors import UserError
from .files import Place
from .images import MAX_FILE_BYTES, decode
from .label_tables import listed_paths, required_listing
from .labelling import NOT_FOUND, Labelling, label
from .matching import Matcher
from .progress import Report
from .sources import SourceFile, is_table, list_files
from .store import Skipped
from .tables import looks_like_table

Given = TypeVar("Given")
Made = TypeVar("Made")
UNLABELLED = "unlabelled"


def labelled_images(
    source: Place, spool: Path, report: Report, labelled: bool = True
) -> tuple[list[SourceFile], Labelling]:
    """By class and name. Unless `labelled`, all are in one class. `spool` is a scratch file."""
    found = list_files(source, spool, report)
    if labelled and is_table(source):
        required_listing(source.read_bytes(), source.name)
    layout = label(found, by_table=is_table(source)) if labelled else _one_class(found, source)
    images = [image for image in found if image.name in layout.class_of]
    if not images and layout.skipped and layout.skipped[0].reason.startswith(NOT_FOUND):
        raise UserError(
            f"No image in the tables of {source} is there. {layout.skipped[0].path}: "
            f"{layout.skipped[0].reason}. Write paths from the table's folder."
        )
    if not images and labelled and is_table(source):
        raise UserError(f"No row of {source} gives an image a class. Fill in its labels.")
    if not (images or labelled):
        raise UserError(f"{source} holds no images. Give image files, or a folder of them.")
    if not images:
        raise UserError(
            f"{source} has no images in class folders. Put each class's images in a folder "
            "named after it, and give the folder above those; or add a CSV table with the columns "
            "'path' and 'label'. Pickled arrays are not read, because opening one can run code."
        )
    return sorted(images, key=lambda image: (layout.class_of[image.name], image.name)), layout


def _one_class(found: list[SourceFile], source: Place) -> Labelling:
    images = [file for file in found if not looks_like_table(file.name)]
    names, absent = [image.name for image in images], []
    if is_table(source):
        matcher, entries = Matcher(images), listed_paths(source.read_bytes(), source.name)
        matched = [(matcher.names(source.name, entry), entry) for entry in entries]
        names = [name for each, _ in matched for name in each[:1]]
        missing = (entry for each, entry in matched if not each)
        absent = [Skipped(path=e.path, reason=f"{NOT_FOUND} ({e.where})") for e in missing]
    return Labelling(dict.fromkeys(names, UNLABELLED), {}, {}, absent, [])


def pixels_of(image: SourceFile, size: int) -> np.ndarray | Skipped:
    """uint8 [size, size, channel], or why there are none."""
    try:
        if image.length > MAX_FILE_BYTES:
            raise ValueError(f"larger than {MAX_FILE_BYTES // 2**20} MiB")
        return decode(image.read(), size)
    except UserError:
        raise  # An outage is no fault of the image.
    except Exception as error:  # Pillow's decoders fail in many types.
        return Skipped(path=image.name, reason=str(error) or type(error).__name__)


def ahead(work: Callable[[Given], Made], items: Iterable[Given], threads: int) -> Iterator[Made]:
    """`map` in threads. Unlike an executor's own, it runs only a little ahead of its reader."""
    waiting: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 8 * threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)

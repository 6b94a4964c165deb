"""A named run's folder, and the record that decides whether a command may resume it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import Timeout

from ..data_prep.errors import UserError
from ..data_prep.files import Place, home, locked, write_file
from ..data_prep.schema import Schema, fingerprint
from ..data_prep.stored import explaining_damage, read_versioned
from .mlflow_store import tracking_uri, without_secrets

FORMAT_VERSION = 1
RECORD = "run.json"


class Record(Schema):
    format_version: int = FORMAT_VERSION
    identity: dict[str, Any]
    run_id: str | None = None
    tracking_uri: str | None = None
    threads: int | None = None
    """A resumed run keeps them, because another number would round differently."""

    def recorded_in(self, run_id: str) -> "Record":
        where = {"run_id": run_id, "tracking_uri": without_secrets(tracking_uri())}
        return self.model_copy(update=where)

    def write(self, folder: Place) -> None:
        write_file(folder / RECORD, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, folder: Place) -> "Record | None":
        if not (folder / RECORD).is_file():
            return None
        with explaining_damage(what := f"The run {folder}", "Delete it, or give another name."):
            return read_versioned(folder / RECORD, cls, what)


def run_folder(name: str, kind: str = "run") -> Place:
    plain = re.sub(r"^\.|[^\w.-]", "_", name, flags=re.ASCII)[:120]
    return home() / f"{kind}s" / (plain if plain == name else f"{plain}-{fingerprint(name)[:8]}")


@contextmanager
def claimed(
    name: str, now: dict[str, Any], defaults: dict[str, Any], kind: str = "run"
) -> Iterator[tuple[Place, Record]]:
    """The folder for the identity `now`, and its record, with a run id if it has started before.

    A record from before a key existed had that key's value in `defaults`.
    """
    folder = run_folder(name, kind)
    try:
        lock = locked(folder).acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"The {kind} '{name}' is running now. Wait, or give another name."
        ) from None
    with lock:
        record = Record.read(folder)
        if not record and any(folder.glob("[!.]*")):
            raise UserError(f"{folder} holds files, and they are not a {kind}. Give another name.")
        record = record or Record(identity=now)
        before = defaults | record.identity
        if changed := [key for key in before if key in now and before[key] != now[key]]:
            differences = "; ".join(f"{key} was {before[key]} and is {now[key]}" for key in changed)
            raise UserError(
                f"The {kind} '{name}' exists with other settings: {differences}. "
                "Restore them to resume it, or give another name."
            )
        yield folder, record

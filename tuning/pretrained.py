"""Pre-train once for all the trials, of any sweep, that would do it alike."""

from collections.abc import Callable
from dataclasses import replace

from ..data_prep.files import Place, home, locked, write_file
from ..data_prep.schema import fingerprint
from ..pipelines.versions import provenance
from ..pipelines.worker import Assignment

_LATER = ("name", "method.", "train.", "features.", "augmenter.", "semantics.", "baselines")


def shapes_pretraining(key: str) -> bool:
    return not key.startswith((*_LATER, "protocol.episodes"))


def shared_folder(given: Assignment) -> Place:
    decisive = {k: v for k, v in given.record.identity.items() if shapes_pretraining(k)}
    return home() / "pretrained" / fingerprint(decisive, given.record.threads, provenance()["code"])


def is_pretrained(shared: Place) -> bool:
    return (shared / "pretrain-last.safetensors").is_file()


def share_pretraining(
    given: Assignment, shared: Place, carry_out: Callable[[Assignment], object]
) -> None:
    """Leave the finished stage's checkpoints in the assignment's folder, and in `shared`.

    Only finished checkpoints are shared, because on S3 the lock holds for one node alone.
    """
    own = given.folder / "checkpoints"
    with locked(shared):
        source, target = shared, own
        if not is_pretrained(shared):
            carry_out(replace(given, goal="pretrain"))
            source, target = own, shared
        # A reader takes the last of these for a sign that all are there.
        stages = reversed(given.recipe.pretrain.stage_names)
        for name in (f"{s}-{which}.safetensors" for s in stages for which in ("best", "last")):
            write_file(target / name, (source / name).read_bytes())

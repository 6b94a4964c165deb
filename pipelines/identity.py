"""What makes two commands the same run."""

import re
from typing import Any

from ..data_prep.plugins import plugin_files
from ..data_prep.schema import fingerprint
from .job import Job
from .overrides import flatten
from .recipe import Recipe

# These say where and how a run is computed, not what. The data are compared by content.
FREE_TO_CHANGE = re.compile(
    r"report|data\.(source|split)|train\.(workers|threads|device)|\w+\.(micro_batch|checkpoint_seconds)"
)
DEFAULTS = flatten(Recipe().model_dump(mode="json", exclude={"method", "protocol"}))


def identity(job: Job) -> dict[str, Any]:
    """All that decides the result."""
    settings = flatten(job.recipe.model_dump(mode="json", exclude={"sweep"}))
    plugins = plugin_files(*job.recipe.code_names())
    return {key: value for key, value in settings.items() if not FREE_TO_CHANGE.fullmatch(key)} | {
        "the plug-ins' fingerprint": fingerprint(*(f.read_bytes() for f in plugins.values())),
        # The protocol and the method decide these two, and pre-training depends on them.
        "the backbone's maps": [job.card.poolings, job.recipe.method_type.needs_maps],
        "the labelled share": job.card.labelled_share,
        "the images' fingerprint": job.store.manifest.fingerprint,
        "the split's fingerprint": fingerprint(job.split.train, job.split.val, job.split.test),
        "the pre-training head": job.recipe.pretraining_head,
        "the starting model's fingerprint": job.extras.start and job.extras.start.fingerprint,
        "the target images' fingerprint": job.target and job.target.pool.fingerprint(),
        "semantics.fingerprint": fingerprint(*(v.tobytes() for v in job.extras.meanings.values())),
    }

"""Put a method through episodes."""

import sys
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import add, or_
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from ..data_prep.errors import Diverged
from ..data_prep.progress import Event, Report, silent
from ..methods.calibration import fit_temperature
from ..methods.method import Method
from ..tasks.draws import Draw, Fetch
from ..tasks.sampler import ProtocolSampler
from ..tasks.scores import Score
from ..tasks.tally import Answers, Tally
from .features import feature_fetch
from .group import Group

_FEATURES_AT_ONCE = 2**20
_PIXELS_AT_ONCE = 2**21
_MOST_TASKS_AT_ONCE = 128
_SMALL_NETWORK_WEIGHTS = 10**6
_MOST_PROCESSES = 16
_TEMPERATURE_EPISODES = 12


def score(
    method: Method,
    sampler: ProtocolSampler,
    episodes: int,
    group: Group,
    report: Report = silent,
    cache: bool = False,
) -> Score:
    """The accuracy on the first `episodes` of `sampler`. It leaves `method` in evaluation mode.

    With `cache`, a frozen backbone's features are stored however few the episodes are.
    """
    fetch: Fetch = partial(sampler.pool.images, device=group.device)
    if not method.adapts_backbone:
        fetch = feature_fetch(method.eval().backbone, {sampler: episodes}, group, report, cache)
    return Score.of(tally(method, sampler, episodes, fetch, group, report).accuracy)


@torch.no_grad()
def validation_temperature(method: Method, val: ProtocolSampler, group: Group) -> float:
    """What calibrates `method`'s logits on a few episodes. All workers must call this."""
    fetch = partial(val.pool.images, device=group.device)
    mine = {}
    for index in group.share(range(_TEMPERATURE_EPISODES)):
        tasks = method.eval().embed(val.load([index], fetch))
        logits = method.predict(method.adapt(tasks.support), tasks.query)
        mine[index] = logits[0].cpu(), tasks.answers[0].cpu()
    found = [pair for _, pair in sorted(reduce(or_, group.gather(mine)).items())]
    # Episodes may differ in their ways.
    rows = [row for logits, _ in found for row in logits]
    padded = pad_sequence(rows, batch_first=True, padding_value=-torch.inf)
    return fit_temperature(padded, torch.cat([answers for _, answers in found]))


def tally(
    method: Method,
    sampler: ProtocolSampler,
    episodes: int,
    fetch: Fetch,
    group: Group,
    report: Report = silent,
    fork: bool = False,
) -> Tally:
    """`fetch` gives what the method takes: images or features. All workers must call this.

    With `fork`, episodes that adapt a small network go to a process for each of torch's threads.
    """
    pool, batch = sampler.pool, sampler.batch(_tasks_at_once(method.eval(), sampler, group))

    def answers_from(start: int) -> tuple[Draw, list[Answers]]:
        draw = sampler.draw(range(episodes)[start : start + batch])
        return draw, answer(method, sampler, draw, fetch)

    mine = Tally(len(pool.classes), episodes, sampler.protocol.sessions or 1)
    starts = group.share(range(0, episodes, batch))
    report(Event(pool.part, 0, episodes))
    mapped = _forked if fork and _gains_from_forking(method) else map
    for start, found in zip(starts, mapped(answers_from, starts), strict=True):
        mine.add(start, pool, *found)
        report(Event(pool.part, start, episodes))
    total = reduce(add, group.gather(mine))
    if broken := int(np.isnan(total.accuracy + total.sessions.sum(1)).sum()):
        raise Diverged(
            f"{method.settings.name} gave NaN logits in {broken} of {episodes} "
            f"{pool.part} episodes. Lower its inner rate or its inner steps, or train.lr."
        )
    report(Event(pool.part, episodes, episodes))
    return total


@torch.no_grad()
def answer(method: Method, sampler: ProtocolSampler, draw: Draw, fetch: Fetch) -> list[Answers]:
    """One for each session. A session holds the classes so far, and nothing of later ones."""
    tasks, sessions = sampler.episodes_of(draw, fetch(draw.items)), sampler.protocol.sessions or 1
    support, found, state = tasks.support, [], None
    for done in range(1, sessions + 1):
        sizes = support.ways, draw.support.shape[1], draw.query.shape[1]
        ways, given, asked = (size * done // sessions for size in sizes)
        so_far, known = support.oldest(ways, given), ways - ways // done
        state = method.extend(state, so_far, known) if known else method.adapt(so_far)
        logits = method.predict(state, tasks.query[:, :asked])
        found.append(Answers.of(logits, draw.answers[:, :asked]))
    return found


def _tasks_at_once(method: Method, sampler: ProtocolSampler, group: Group) -> int:
    backbone, images = method.backbone, sampler.protocol.images
    if not method.adapts_backbone:
        images += sampler.protocol.known_classes * method.synthetic_examples
        fitting = (
            _FEATURES_AT_ONCE * (1 if method.differentiable else 4) // (images * backbone.width)
        )
    elif method.batches_on(group.device):
        fitting = _PIXELS_AT_ONCE // (images * backbone.preprocessing.input_size**2)
    else:
        fitting = 1
    return min(max(1, fitting), _MOST_TASKS_AT_ONCE)


def _gains_from_forking(method: Method) -> bool:
    """A small network's operations are too short for threads to share."""
    small = sum(weight.numel() for weight in method.parameters()) < _SMALL_NETWORK_WEIGHTS
    # macOS's libraries do not survive a fork, nor do the threads that autograd starts for a GPU.
    safe = sys.platform == "linux" and not torch.cuda.is_available()
    return method.adapts_backbone and small and safe and torch.get_num_threads() > 1


def _forked(work: Callable[[Any], Any], starts: Any) -> Iterable[Any]:
    """A DataLoader's workers have one thread each, and pass on their errors."""
    return DataLoader(
        starts,
        batch_size=None,
        collate_fn=work,
        num_workers=min(torch.get_num_threads(), _MOST_PROCESSES),
        prefetch_factor=8,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )

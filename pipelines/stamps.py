"""Say what a model is, and how its training bears on a score."""

from ..data_prep.plugins import is_plugin
from ..data_prep.splits import benchmark_of
from ..methods.backbones.published import known_overlap, training_data
from ..methods.backbones.settings import is_published
from ..methods.registry import find_method
from ..tasks.pool import Pool
from ..tasks.protocol import PROTOCOLS, Protocol
from ..tasks.sampler import EpisodeSampler
from .model import Card
from .results import Stamps, Subject

TARGET_IMAGES = "unlabelled images of a target domain"
_BSCD_TARGETS = ("crop-diseases", "eurosat", "isic", "chestx")
_BSCD_SIZE = 224
_EPISODES_TO_CHECK = 100


def subject_of(card: Card) -> Subject:
    backbone, settings, method = card.backbone, card.method, find_method(card.method.name)
    stages = [f"external: {training_data(name)}" for name in backbone.published]
    stages += ["whatever the plug-in loads"] if is_plugin(backbone.name) else []
    stages += ["training classes"] if card.pretrained_here else []
    own = not (
        is_published(backbone.name) or is_plugin(backbone.name) or backbone.name == "identity"
    )
    names = [f"{backbone.name}-{backbone.width}" if own else backbone.name, *backbone.others]
    return Subject(
        method=settings.name,
        family=method.family,
        backbone=" + ".join(names),
        pretraining="; then ".join(dict.fromkeys([*stages, *card.history])) or "none",
        external_weights=bool(backbone.published),
        transductive=method.is_transductive(settings),
    )


def stamps_for(card: Card, test: EpisodeSampler, protocol: Protocol, leaks: list[str]) -> Stamps:
    pool = test.pool
    departures = _from_bscd(card, pool, protocol) if protocol.name == "bscd-fsl" else []
    if protocol.concentration:
        queries = test.draw(range(_EPISODES_TO_CHECK)).query
        if repeating := sum(len(set(each)) < len(each) for each in queries.tolist()):
            share = repeating / _EPISODES_TO_CHECK
            departures.append(
                f"classes are so small that about {share:.0%} of episodes repeat a query"
            )
    if card.training_splits and card.labelled_share > (protocol.labelled_share or 1):
        departures.append(f"trained with {card.labelled_share:.0%} of the labels")
    overlap = next(filter(None, (known_overlap(n, pool) for n in card.backbone.published)), None)
    names = None
    if find_method(card.method.name).uses_names(card.method):
        names = card.semantics.described(card.backbone.name)
    return Stamps(leaks=leaks, overlap=overlap, departures=departures, class_names=names)


def _from_bscd(card: Card, pool: Pool, protocol: Protocol) -> list[str]:
    target, given, found = benchmark_of(pool.split), card.preprocessing, []
    if card.backbone.published:
        found.append("starts from published weights")
    if TARGET_IMAGES in card.history:
        found.append(f"trained on {TARGET_IMAGES}")
    if others := card.training_splits - {"mini-imagenet"}:
        found.append(f"trained on the split {', '.join(sorted(others))}, not mini-imagenet")
    for key in ("ways", "queries", "episodes"):
        if (value := getattr(protocol, key)) != (usual := PROTOCOLS[protocol.name][key]):
            found.append(f"{value} {key}, not {usual}")
    if (card.backbone.name, card.backbone.width) != ("resnet10", 64):
        found.append("the backbone is not ResNet-10")
    stored = _BSCD_SIZE if target == "eurosat" and given.size >= 64 else given.size  # Its own side.
    if (side := min(stored, given.input_size)) < _BSCD_SIZE or given.input_size != _BSCD_SIZE:
        found.append(f"{side} px images, not {_BSCD_SIZE}")
    if pool.split.name not in _BSCD_TARGETS:
        found.append(f"the split {pool.split.name} is not one of its four whole test sets")
    return found

"""How well what `predict` says holds, over random 5-way support sets of a labelled source."""

import argparse

import numpy as np
import torch

from metashot.pipelines.deploy.classifier import Classifier
from metashot.pipelines.memory import keep_freed_memory

WAYS, QUERIES, SETS, BINS = 5, 10, 100, 10


def one_set(whole, shots, random):
    """A sixth class stands for none of these."""
    examples, labels = whole.examples, np.array(whole.examples.labels)
    chosen = random.permutation(whole.classes)[: WAYS + 1]
    rows = np.array(
        [random.permutation(np.flatnonzero(labels == c))[: shots + QUERIES] for c in chosen]
    )
    support = examples.only(rows[:WAYS, :shots].ravel().tolist())
    classifier = Classifier(whole.model, support, {})
    probabilities, familiar = classifier.outputs(examples.inputs[rows[:, shots:].ravel()])
    confidence, guesses = probabilities[:-QUERIES].max(1)
    right = (guesses == torch.arange(WAYS).repeat_interleave(QUERIES)).float()
    figures = {
        "accuracy": right.mean(),
        "expected": classifier.diagnosis.expected_accuracy or np.nan,
        "known kept": familiar[:-QUERIES].float().mean(),
        "unknown refused": 1 - familiar[-QUERIES:].float().mean(),
        "false suspects a set": len(classifier.diagnosis.suspects),
    }
    if shots > 1:
        support.labels[shots - 1] = support.labels[-1]
        spoilt = support.only(list(range(len(support.labels))))
        named = {each.path for each in Classifier(whole.model, spoilt, {}).diagnosis.suspects}
        figures["wrong label named"] = support.names[shots - 1] in named
    return figures, confidence, right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    keep_freed_memory()
    for source in parser.parse_args().sources:
        whole, random = Classifier.fit(source, device="cpu"), np.random.default_rng(0)
        for shots in (1, 5):
            figures, *columns = zip(
                *(one_set(whole, shots, random) for _ in range(SETS)), strict=True
            )
            confidence, right = map(torch.cat, columns)
            gaps = np.bincount((confidence * BINS).int().clamp(max=BINS - 1), right - confidence)
            means = {key: np.mean([float(each[key]) for each in figures]) for key in figures[0]}
            means["calibration error"] = abs(gaps).sum() / len(right)
            print(source, shots, {key: round(float(mean), 3) for key, mean in means.items()})


if __name__ == "__main__":
    main()

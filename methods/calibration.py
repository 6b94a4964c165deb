"""Temperature scaling (Guo et al., 2017), for when there are few held-out examples."""

import torch
from torch import Tensor

_LOG_RANGE, _POINTS, _REFINEMENTS = 12.0, 25, 3


def fit_temperature(logits: Tensor, labels: Tensor, usual: float = 1, trust: float = 0) -> float:
    """What to divide `logits` [example, way] by, so that `labels` are likeliest.

    `trust` is the precision of a prior on its logarithm, centred on that of `usual`. Without one,
    the labels are smoothed as Platt's are, so that no mistake at all does not mean certainty.
    """
    logits, doubt = logits.double() / usual, 0 if trust else 1 / (len(labels) + 2)
    best, reach = 0.0, _LOG_RANGE

    def loss(log_temperature: Tensor) -> Tensor:
        scores = (logits / log_temperature.exp()).log_softmax(-1)
        own = scores.gather(1, labels[:, None])[:, 0]
        others = (1 - own.exp()).clamp(min=1e-300).log()
        return trust / 2 * log_temperature**2 - own.lerp(others, doubt).sum()

    for _ in range(_REFINEMENTS):
        tried = torch.linspace(best - reach, best + reach, _POINTS, dtype=torch.float64)
        best = float(tried[torch.stack(list(map(loss, tried))).nan_to_num(torch.inf).argmin()])
        reach *= 2 / (_POINTS - 1)
    return usual * float(torch.tensor(best).exp())

"""Small networks that several methods share."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with a leaky ReLU between them."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


def both_ways(lstm: nn.LSTM, values: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Both directions' sum at each example [task, example, hidden], and at the end [task, hidden].

    `values` are [task, example, width]. Those where `real` [task, example] is false are skipped.
    """
    order = (~real).int().argsort(dim=1, stable=True)[..., None]
    packed = pack_padded_sequence(values.take_along_dim(order, 1), real.sum(1).cpu(), True, False)
    outputs, (ends, _) = lstm(packed)
    states = pad_packed_sequence(outputs, batch_first=True, total_length=values.shape[1])[0]
    return states.take_along_dim(order.argsort(1), 1).unflatten(2, (2, -1)).sum(2), ends.sum(0)

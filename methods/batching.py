"""Whether tasks are being batched with `torch.vmap`, under which some quicker routes fail."""

import torch


def under_vmap() -> bool:
    return torch._C._are_functorch_transforms_active()  # torch has no public call for it.

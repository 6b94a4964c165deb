"""A network from images to features, with the preprocessing that it expects."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from ...data_prep.errors import UserError
from ...data_prep.schema import Schema, fingerprint
from ...tasks.augment import to_grey
from ...tasks.devices import multiplies_bfloat16
from ..batching import under_vmap
from ..randomness import seeded
from .columns import Columns
from .products import OneDNNProducts, has_large_products, suits_onednn


class Preprocessing(Schema):
    """How a file becomes the network's input."""

    size: int
    """The side of the stored image."""
    resize: str
    """How the file was brought to that size."""
    input_size: int
    """The side that the network sees. Pretrained networks get small images enlarged."""
    mean: list[float]
    """For each input channel, of pixels in 0..1."""
    std: list[float]
    columns: list[str] = Field([], exclude_if=lambda columns: not columns)
    """If the inputs are ready feature vectors, the names of their `size` numbers."""

    @property
    def vectors(self) -> bool:
        return bool(self.columns)


Precision = Literal["float32", "mixed", "bfloat16"]
"""`mixed` is bfloat16 in training alone, and only on a device where that is quicker."""


class Backbone(nn.Module):
    """Images [image, 1 or 3, size, size] in 0..1 -> features [image, width]."""

    mean: Tensor
    std: Tensor
    precision: Precision = "float32"

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name))[:, None, None]
            self.register_buffer(name, values, persistent=False)
        self._drift: dict[str, Tensor] | None = None
        self._is_large = has_large_products(network)
        self.give_maps(False)
        columns = len(network.columns) if isinstance(network, Columns) else 1
        self.parts = [self.width // columns] * columns
        """The widths of the pieces that the features are made of: layers, networks or columns."""
        self.train()

    @property
    def members(self) -> list["Backbone"]:
        return [self]

    @property
    def core(self) -> "Backbone":
        """The one member that pre-training trains."""
        return self.members[0]

    def blank(self) -> Tensor:
        """A batch of one input."""
        side = self.preprocessing.size
        return self.mean.new_zeros((1, side) if self.preprocessing.vectors else (1, 1, side, side))

    @torch.no_grad()
    def give_maps(self, wanted: bool) -> None:
        """Choose between the network's own features and its last map, flattened."""
        if wanted and not hasattr(self.network, "forward_features"):
            raise UserError(
                "This method needs feature maps. Give the backbone a method `forward_features` "
                "that returns them as [image, channel, height, width]."
            )
        self.maps, training = wanted, self.training
        found = self.eval()._outputs(self.blank())
        self.train(training)
        height, width, channels = found.shape[1:] if wanted else (1, 1, found.shape[1])
        self.map_shape, self.width = (height, width, channels), height * width * channels

    def by_feature(self, values: Tensor) -> Tensor:
        """[..., part] -> [..., width]: each part's value, for each of its features."""
        return values.repeat_interleave(torch.tensor(self.parts, device=values.device), dim=-1)

    def local(self, features: Tensor) -> Tensor:
        """[..., width] -> [..., position, channel]."""
        return features.unflatten(-1, (-1, self.map_shape[-1]))

    @property
    def frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.parameters())

    def freeze(self) -> "Backbone":
        """Fix the weights and the running statistics."""
        return self.requires_grad_(False).eval()

    def tunable(self) -> dict[str, nn.Parameter]:
        """The weights that images pass through, frozen or not. CLIP has others."""
        own = set(getattr(self.network, "tunable", self.network).parameters())
        return {name: weight for name, weight in self.named_parameters() if weight in own}

    def thaw(self) -> "Backbone":
        for weight in self.tunable().values():
            weight.requires_grad_()
        return self

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> Tensor:
        return self._outputs(images).flatten(1)

    def _outputs(self, images: Tensor) -> Tensor:
        inputs = self.inputs(images)
        with self.precise(images):
            outputs = self._last_map(inputs) if self.maps else self.network(inputs)
        return outputs.to(images.dtype)

    def precise(self, images: Tensor) -> AbstractContextManager[Any]:
        """What to run the network in."""
        mixed = self.precision == "mixed" and self.training and multiplies_bfloat16(images.device)
        if mixed or self.precision == "bfloat16":
            return torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False)
        return OneDNNProducts() if self._is_large and suits_onednn(images) else nullcontext()

    def inputs(self, images: Tensor) -> Tensor:
        """What the network takes."""
        if self.preprocessing.vectors:
            return images
        if len(self.mean) == 1:
            images = to_grey(images)
        if images.shape[-1] != (side := self.preprocessing.input_size):
            images = F.interpolate(images, (side, side), mode="bicubic", antialias=True)
        # Grey images broadcast to three channels here.
        inputs = (images - self.mean) / self.std
        if under_vmap():
            return inputs
        return inputs.to(memory_format=torch.channels_last)

    def _last_map(self, inputs: Tensor) -> Tensor:
        """[image, height, width, channel]. timm's models have three layouts."""
        network: Any = self.network
        maps = network.forward_features(inputs)
        if maps.ndim == 3:
            tokens = maps[:, getattr(network, "num_prefix_tokens", 0) :]
            side = math.isqrt(tokens.shape[1])
            return tokens.unflatten(1, (side if side**2 == tokens.shape[1] else 1, -1))
        return maps if getattr(network, "output_fmt", "") == "NHWC" else maps.permute(0, 2, 3, 1)

    def embed_tasks(self, images: Tensor, real: Tensor | None, seeds: tuple[int, ...]) -> Tensor:
        """`images` [task, example, ...] -> [task, example, width], zero where `real` is false.

        In training each task is a batch of its own, with its own dropout, so that its gradient
        does not depend on which other tasks share its worker or its micro-batch.
        """
        # A mask makes the host wait for a GPU, so there is none without padding.
        tasks = images if real is None else [i[kept] for i, kept in zip(images, real, strict=True)]
        if self.training:
            features = torch.cat([self._train_on(*task) for task in zip(tasks, seeds, strict=True)])
        else:
            features = self(images.flatten(0, 1) if real is None else images[real])
        if real is None:
            return features.unflatten(0, images.shape[:2])
        return features.new_zeros(*real.shape, self.width).index_put((real,), features)

    def _train_on(self, images: Tensor, seed: int) -> Tensor:
        with seeded(seed, images.device):
            if self._drift is None:
                return self(images)
            scratch = {name: buffer.clone() for name, buffer in self.named_buffers()}
            features = functional_call(self, scratch, images)
        for name, drift in self._drift.items():
            drift += scratch[name] - self.get_buffer(name)
        return features

    def statistics(self) -> dict[str, Tensor]:
        """The running means and variances of batch normalisation."""
        running = ("running_mean", "running_var")
        return {name: buffer for name, buffer in self.named_buffers() if name.endswith(running)}

    @contextmanager
    def deferring_statistics(self, drift: dict[str, Tensor]) -> Iterator[None]:
        """Leave `statistics()` alone, and add the change that each task would make to `drift`."""
        self._drift = drift
        try:
            yield
        finally:
            self._drift = None

    def fingerprint(self) -> str:
        """Identify the function from pixels to features."""
        tensors = (t.reshape(-1).cpu().view(torch.uint8) for t in self.state_dict().values())
        weights = [fingerprint(tensor.numpy().tobytes()) for tensor in tensors]
        rounded = ["bfloat16"] if self.core.precision == "bfloat16" else []
        inputs = self.preprocessing.model_dump()
        return fingerprint(repr(self.network), self.maps, inputs, weights, *rounded)

"""Augmenters that learn, on the training classes, how the examples of a class vary."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...tasks.episodes import Support
from ..layers import mlp
from ..randomness import TaskNoise
from .augmenter import Augmenter, AugmenterSettings, interpolated
from .base import Base, Shapes

_BATCH = 128
_DELTAS = 4096
_DIFFUSION_STEPS, _TIME_WIDTH = 20, 16
_TRAINING = {"samples": 20, "hidden": 256, "steps": 1000, "lr": 1e-3}


class Generator(Augmenter):
    """It works on features that are centred, and scaled to a mean square of 1."""

    mean: Tensor
    scale: Tensor
    betas = (0.9, 0.999)

    def __init__(self, shapes: Shapes, settings: AugmenterSettings) -> None:
        super().__init__(shapes, settings)
        self.register_buffer("mean", torch.zeros(shapes.width))
        self.register_buffer("scale", torch.ones(()))
        self.build(shapes)
        self.requires_grad_(False)  # Meta-training leaves it alone.

    def build(self, shapes: Shapes) -> None:
        raise NotImplementedError

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        """One step's: each with the module that it trains."""
        raise NotImplementedError

    def generate(self, support: Support, noise: TaskNoise) -> Tensor:
        raise NotImplementedError

    def fit(self, base: Base) -> None:
        self.mean.copy_(base.features.mean((0, 1)))
        self.scale.copy_((base.features - self.mean).square().mean().sqrt().clamp(min=1e-12))
        base = base._replace(features=self._standard(base.features))
        given, weights = self.settings, list(self.requires_grad_().parameters())
        optimizer = torch.optim.Adam(weights, betas=self.betas, fused=True)
        with torch.enable_grad():
            for step in range(given.steps):
                optimizer.param_groups[0]["lr"] = given.lr * min(1, 2 - 2 * step / given.steps)
                for loss, trained in self.losses(base):
                    loss.backward(inputs=list(trained.parameters()))
                    optimizer.step()
                    optimizer.zero_grad()
        self.requires_grad_(False).finish(base)

    def finish(self, base: Base) -> None:
        """Keep what generation needs of the training classes."""

    def forward(self, support: Support, noise: TaskNoise) -> Tensor:
        standard = replace(support, inputs=self._standard(support.inputs))
        return self.generate(standard, noise) * self.scale + self.mean

    def _standard(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.scale


def pairs(base: Base, count: int = _BATCH) -> tuple[Tensor, Tensor, Tensor]:
    """Two different examples [count, width] of each of `count` classes, and those classes."""
    classes, examples, _ = base.features.shape
    owners, first, offset = (torch.randint(n, (count,)) for n in (classes, examples, examples - 1))
    second = (first + 1 + offset) % examples
    return base.features[owners, first], base.features[owners, second], owners


def _beside(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-1)


class DeepSMOTE(Generator):
    """SMOTE among the codes of an autoencoder (Dablain, Krawczyk and Chawla, 2022)."""

    defaults = _TRAINING | {"latents": 64, "neighbours": 5, "noise": 0.3}

    def build(self, shapes: Shapes) -> None:
        widths = (shapes.width, self.settings.hidden, self.settings.latents)
        self.encoder, self.decoder = mlp(*widths), mlp(*reversed(widths))

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        mixed = pairs(base)[0]
        alike = base.features[torch.randint(len(base.features), ())][:_BATCH]
        # The paper's penalty reorders one class's codes and targets alike, which cancels.
        errors = [F.mse_loss(self.decoder(self.encoder(each)), each) for each in (mixed, alike)]
        yield errors[0] + errors[1], self

    def generate(self, support: Support, noise: TaskNoise) -> Tensor:
        given, codes = self.settings, replace(support, inputs=self.encoder(support.inputs))
        between = interpolated(codes, given.samples, given.neighbours, given.noise, noise)
        return self.decoder(between)


class Conditional(Generator):
    """Its decoder takes one example of a class and a code, and gives the way to another."""

    def build(self, shapes: Shapes) -> None:
        given = self.settings
        self.decoder = mlp(shapes.width + given.latents, given.hidden, shapes.width)

    def decode(self, reference: Tensor, code: Tensor) -> Tensor:
        return reference + self.decoder(_beside(reference, code))

    def codes(self, like: Tensor, noise: TaskNoise) -> Tensor:
        return noise.normal(like.new_empty(*like.shape[:-1], self.settings.latents))

    def generate(self, support: Support, noise: TaskNoise) -> Tensor:
        references = support.in_turn(self.settings.samples)
        return self.decode(references, self.codes(references, noise))


class DeltaEncoder(Conditional):
    """Applies the differences within training classes to a new one (Schwartz et al., 2018)."""

    defaults = _TRAINING | {"latents": 16, "lr": 1e-4}
    deltas: Tensor

    def build(self, shapes: Shapes) -> None:
        super().build(shapes)
        self.encoder = mlp(2 * shapes.width, self.settings.hidden, self.settings.latents)
        self.register_buffer("deltas", torch.zeros(_DELTAS, self.settings.latents))

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        wanted, reference, _ = pairs(base)
        errors = wanted - self.decode(reference, self.encoder(_beside(wanted, reference)))
        yield (F.normalize(errors, dim=-1).square() * errors.abs()).sum(-1).mean(), self

    def finish(self, base: Base) -> None:
        self.deltas.copy_(self.encoder(_beside(*pairs(base, _DELTAS)[:2])))

    def codes(self, like: Tensor, noise: TaskNoise) -> Tensor:
        return self.deltas[(noise.uniform(like[..., 0]) * _DELTAS).long().clamp(max=_DELTAS - 1)]


class VAE(Conditional):
    """A conditional variational autoencoder (Sohn, Lee and Yan, 2015)."""

    defaults = _TRAINING | {"latents": 32}

    def build(self, shapes: Shapes) -> None:
        super().build(shapes)
        self.encoder = mlp(2 * shapes.width, self.settings.hidden, 2 * self.settings.latents)

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        wanted, reference, _ = pairs(base)
        mean, log_std = self.encoder(_beside(wanted, reference)).chunk(2, dim=-1)
        made = self.decode(reference, mean + log_std.exp() * torch.randn_like(mean))
        divergence = ((mean.square() + (2 * log_std).exp() - 1) / 2 - log_std).sum(-1).mean()
        # The likelihood at its best variance, so that no weight for the divergence needs tuning.
        yield wanted.shape[-1] / 2 * F.mse_loss(made, wanted).log() + divergence, self


class GAN(Conditional):
    """A conditional Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017)."""

    defaults = _TRAINING | {"latents": 32, "lr": 1e-4}
    betas = (0.5, 0.9)
    critic_steps, penalty = 3, 10

    def build(self, shapes: Shapes) -> None:
        super().build(shapes)
        self.critic = mlp(2 * shapes.width, self.settings.hidden, 1)

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        for step in range(self.critic_steps + 1):
            real, reference, _ = pairs(base, _BATCH // 2)
            code = torch.randn_like(real[:, :1].expand(-1, self.settings.latents))
            with torch.set_grad_enabled(last := step == self.critic_steps):
                made = self.decode(reference, code)
            if last:
                yield -self._score(made, reference).mean(), self.decoder
                return
            between = real.lerp(made, torch.rand_like(real[:, :1])).requires_grad_()
            total = self._score(between, reference).sum()
            slopes = torch.autograd.grad(total, between, create_graph=True)[0].norm(dim=-1)
            gap = self._score(made, reference) - self._score(real, reference)
            yield gap.mean() + self.penalty * (slopes - 1).square().mean(), self.critic

    def _score(self, example: Tensor, reference: Tensor) -> Tensor:
        return self.critic(_beside(example - reference, reference))


class Diffusion(Generator):
    """Denoising diffusion (Ho, Jain and Abbeel, 2020), given one example of the class."""

    defaults = _TRAINING

    def build(self, shapes: Shapes) -> None:
        hidden = self.settings.hidden
        self.times = nn.Embedding(_DIFFUSION_STEPS + 1, _TIME_WIDTH)
        self.denoiser = mlp(2 * shapes.width + _TIME_WIDTH, hidden, hidden, shapes.width)
        # A narrow network cannot copy its inputs through, so each step has a share of both.
        self.shares = nn.Embedding(_DIFFUSION_STEPS + 1, 2)
        self.shares.weight.data = torch.stack([(kept := self._kept()).sqrt(), (1 - kept) / 2], 1)

    def _kept(self) -> Tensor:
        """[step]: the signal's share of the variance, on the cosine schedule."""
        return torch.linspace(0, math.pi / 2, _DIFFUSION_STEPS + 1).cos().square()

    def clean(self, noisy: Tensor, reference: Tensor, step: Tensor) -> Tensor:
        own, other = self.shares(step).split(1, dim=-1)
        change = self.denoiser(_beside(noisy, reference, self.times(step)))
        return own * noisy + other * reference + change

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        wanted, reference, _ = pairs(base)
        step = torch.randint(1, _DIFFUSION_STEPS + 1, (len(wanted),), device=wanted.device)
        kept = self._kept().to(wanted)[step, None]
        noisy = kept.sqrt() * wanted + (1 - kept).sqrt() * torch.randn_like(wanted)
        yield F.mse_loss(self.clean(noisy, reference, step), wanted), self

    def generate(self, support: Support, noise: TaskNoise) -> Tensor:
        references, kept = support.in_turn(self.settings.samples), self._kept().tolist()
        sample = noise.normal(references)
        for step in range(_DIFFUSION_STEPS, 0, -1):
            steps = torch.full(sample.shape[:-1], step, device=sample.device)
            now, before = kept[step], kept[step - 1]
            lost = 1 - now / before
            towards = before**0.5 * lost * self.clean(sample, references, steps)
            mean = (towards + (1 - lost) ** 0.5 * (1 - before) * sample) / (1 - now)
            sample = mean + (lost * (1 - before) / (1 - now)) ** 0.5 * noise.normal(sample)
        return sample

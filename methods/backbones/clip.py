"""CLIP's two towers, from open_clip. A name is clip:MODEL.WEIGHTS, such as clip:ViT-B-32.openai."""

import logging
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data_prep.errors import UserError, did_you_mean
from .cached import cached_weights

CLIP = "clip:"
_TEXTS_AT_ONCE = 64


def is_clip(name: str) -> bool:
    return name.startswith(CLIP) and "." in name


def _library() -> Any:
    try:
        import open_clip
    except ImportError:
        raise UserError("CLIP needs an extra. Run: pip install 'metashot[clip]'") from None
    return open_clip


def _model_and_tag(name: str) -> tuple[str, str]:
    model, _, tag = name.removeprefix(CLIP).rpartition(".")
    return model, tag


def clip_config(name: str) -> dict[str, Any]:
    """The weights' `mean`, `std` and image `size`. It refuses a name that open_clip lacks."""
    library, (model, tag) = _library(), _model_and_tag(name)
    if not library.is_pretrained_cfg(model, tag):
        choices = [f"{CLIP}{model}.{tag}" for model, tag in library.list_pretrained()]
        raise UserError(f"open_clip has no weights '{name}'. {did_you_mean(name, choices)}")
    side = library.get_model_config(model)["vision_cfg"]["image_size"]
    return library.get_pretrained_cfg(model, tag) | {"size": side}


class Towers(nn.Module):
    """As a network, it is the image tower."""

    def __init__(self, name: str, pretrained: bool = True, side: int | None = None) -> None:
        super().__init__()
        (model, tag), config = _model_and_tag(name), clip_config(name)
        logging.getLogger("open_clip").setLevel(logging.ERROR)
        cached = cached_weights(config.get("hf_hub"), "open_clip_model.safetensors")
        self.clip: Any = _library().create_model(
            model,
            pretrained=(cached or tag) if pretrained else None,
            # OpenAI's weights need this activation, and open_clip would only warn.
            force_quick_gelu=config.get("quick_gelu", False),
            force_image_size=None if side == config["size"] else side,
        )

        self.clip.requires_grad_(False).visual.requires_grad_()

    @property
    def tunable(self) -> nn.Module:
        return self.clip.visual

    def forward(self, images: Tensor) -> Tensor:
        return self.clip.encode_image(images)

    @property
    def token_width(self) -> int:
        if getattr(self.clip, "text_pool_type", "") != "argmax" or self.clip.attn_mask is None:
            raise UserError("This model's text tower is not CLIP's own. Try clip:ViT-B-32.openai.")
        return self.clip.token_embedding.embedding_dim

    def prompted(self, tokens: Tensor, context: Tensor) -> Tensor:
        """Text features [way, width] of `tokens` [way, slot], with `context` after their start.

        Attention is causal, so the start and the context come out the same in every prompt. They
        are computed once: all prompts lie in one sequence, where none can see another's own words.
        """
        clip, tokens, shared = self.clip, tokens.long(), 1 + len(context)
        lengths = tokens.argmax(1)  # The end token has the highest number.
        slots = torch.arange(1, tokens.shape[1], device=tokens.device)
        owners, own = (slots <= lengths[:, None]).nonzero().T
        if shared + int(lengths.max()) > len(clip.positional_embedding):
            raise UserError("A class's name is too long for CLIP. Lower method.context.")
        start, words = (clip.token_embedding(t) for t in (tokens[0, :1], tokens[owners, own + 1]))
        positions = torch.cat([torch.arange(shared, device=own.device), shared + own])
        owners = F.pad(owners, (shared, 0), value=-1)
        visible = ((owners[:, None] == owners) | (owners < 0)) & (positions[:, None] >= positions)
        sequence = torch.cat([start, context, words]) + clip.positional_embedding[positions]
        mask = sequence.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)
        ends = clip.transformer(sequence[None], attn_mask=mask)[0, shared - 1 + lengths.cumsum(0)]
        return clip.ln_final(ends) @ clip.text_projection


def tokens_of(name: str, texts: tuple[str, ...]) -> Tensor:
    """[text, slot]"""
    return _library().get_tokenizer(_model_and_tag(name)[0])(list(texts))


@lru_cache(maxsize=8)
@torch.no_grad()
def encode_texts(name: str, texts: tuple[str, ...]) -> Tensor:
    """[text, width]"""
    clip = Towers(name).eval().clip
    return torch.cat(list(map(clip.encode_text, tokens_of(name, texts).split(_TEXTS_AT_ONCE))))

"""The recipe's `semantics` section, and the vectors that it gives to classes."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from pydantic import field_validator

from ..data_prep.class_vectors import (
    read_attributes,
    read_descriptions,
    read_word_vectors,
    words_of,
)
from ..data_prep.errors import UserError, some
from ..data_prep.files import checked_path, on_disk, place
from ..data_prep.schema import Schema
from ..data_prep.several import source_and_class
from ..data_prep.tables import looks_like_table
from ..methods.backbones.clip import clip_config, encode_texts, is_clip, tokens_of
from ..methods.backbones.factory import explaining_weights

Meanings = dict[str, np.ndarray]
"""A vector for each class, by name."""


class Semantics(Schema):
    source: str | None = None
    """An attribute table, a word-vector file, or clip:NAME. Default: a CLIP backbone's own."""
    prompt: str = "a photo of a {}."
    """What a text encoder reads, with the class's name for the braces."""
    descriptions: str | None = None
    """A table of `class` and `description`. A description follows its class's prompt."""

    @field_validator("source", "descriptions")
    @classmethod
    def _exists(cls, source: str | None) -> str | None:
        if source and is_clip(source):
            clip_config(source)
        return source and checked_path(source)

    @field_validator("prompt")
    @classmethod
    def _has_a_name(cls, prompt: str) -> str:
        if "{}" not in prompt:
            raise ValueError("write {} where the class's name goes")
        return prompt

    def mapped(self, change: Callable[[str], str]) -> "Semantics":
        """With each file's path changed."""
        files = self.model_dump(include={"source", "descriptions"}, exclude_none=True)
        return self.model_copy(update={k: change(v) for k, v in files.items() if not is_clip(v)})

    def described(self, backbone: str) -> str:
        source = self.source or backbone
        if is_clip(source):
            return "names and descriptions" if self.descriptions else "names"
        return "attributes" if looks_like_table(source) else "word vectors"


def meanings_of(
    semantics: Semantics,
    backbone: str,
    needed: Sequence[str],
    others: Sequence[str] = (),
    tokens: bool = False,
) -> Meanings:
    """For all the classes `needed`, and for the `others` that have one."""
    source = semantics.source or backbone
    own = {name: source_and_class(name)[1] for name in (*needed, *others)}
    names = list(dict.fromkeys(own.values()))
    if is_clip(source):
        described = {}
        if semantics.descriptions:
            described = _read(semantics.descriptions, read_descriptions, names)
            _require(described, [own[name] for name in needed], semantics.descriptions)
        bare = {own[name] for name in needed} - described.keys()
        if ids := [
            name for name in bare if re.fullmatch(r"(n|class|label)? ?\d{2,}", words_of(name))
        ]:
            raise UserError(
                f"The classes {some(ids)} are ids, which mean nothing to a text encoder. Give "
                "them words in semantics.descriptions, or rename them."
            )
        prompt = "{}." if tokens else semantics.prompt  # The words before the name are learnt.
        texts = (f"{prompt.replace('{}', words_of(n))} {described.get(n, '')}" for n in names)
        with explaining_weights(source):
            vectors = (tokens_of if tokens else encode_texts)(source, tuple(map(str.strip, texts)))
        found = dict(zip(names, vectors.float().numpy(), strict=True))
    else:
        reader = read_attributes if looks_like_table(source) else read_word_vectors
        found = _read(source, reader, names)
    _require(found, [own[name] for name in needed], source)
    first: dict[bytes, str] = {}
    for name in (own[name] for name in needed):
        if (other := first.setdefault(found[name].tobytes(), name)) != name:
            raise UserError(
                f"{source} gives '{other}' and '{name}' one vector. Tell them apart in it."
            )
    return {name: found[plain] for name, plain in own.items() if plain in found}


def _read(file: str, reader: Callable[[Path, list[str]], dict], names: list[str]) -> dict:
    if not place(file).is_file():
        raise UserError(f"The file '{file}' of class semantics does not exist. Correct its path.")
    with on_disk(place(file)) as path:
        return reader(path, names)


def _require(found: dict, names: list[str], source: str) -> None:
    if missing := set(names) - found.keys():
        raise UserError(f"{source} has nothing for the classes {some(missing)}. Add them to it.")

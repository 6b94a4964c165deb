"""Published weights that are on this machine already."""


def cached_weights(repository: str | None, file: str) -> str | None:
    """The hub's client would first ask for a newer copy, and wait for long without a network."""
    from huggingface_hub import try_to_load_from_cache

    found = repository and try_to_load_from_cache(repository.rstrip("/"), file)
    return found if isinstance(found, str) and found.endswith(".safetensors") else None

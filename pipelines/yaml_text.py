"""Read YAML as text, lists and dictionaries. The schema knows which values are numbers."""

from typing import Any

import yaml

from ..data_prep.errors import UserError

_NULLS = ("", "~", "null", "none")


def scalar(text: str) -> str | None:
    return None if text.casefold() in _NULLS else text


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, since YAML reads `1e-3` as a string, `010` as 8 and `no` as false."""

    def construct_scalar(self, node: Any) -> Any:
        return node.value if node.style else scalar(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > 16:
            raise UserError(f"{where} has more than 16 aliases. Write the values out.")
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from error

"""Read a config in JSON or YAML, without YAML's surprises: octal numbers, and text that turns into another type."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from seqpar_kernels.errors import UsageError

from ..options.option import without_repeated_keys

_MAX_BYTES = 2**20
_TAG = "tag:yaml.org,2002:"


def read(path: Path, takes_text: Callable[[str], bool]) -> dict[str, Any]:
    """The values by their options' names. An option that `takes_text` gets its value as it is written."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UsageError("it is over 1 MiB, so it is no config, and its suffix is not that of a result")
    try:
        is_json = path.suffix.lower() == ".json"
        values = json.loads(data, object_pairs_hook=without_repeated_keys) if is_json else _of_yaml(data, takes_text)
    except yaml.YAMLError as error:
        raise UsageError(f"it is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UsageError("it must map the names of flags to their values, as in `num_frames: 33`")
    return without_repeated_keys((_option_of(key), value) for key, value in values.items())


def _option_of(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        without_repeated_keys((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> Any:
        """YAML reads 0123 as 83, and 16:9 as 969. Such a value stays text, which an option for a number refuses."""
        return node.value if re.match(r"[-+]?0[0-9_]|.*:", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_decimal)


def _of_yaml(data: bytes, takes_text: Callable[[str], bool]) -> Any:
    loader = _Loader(data)
    if not isinstance(document := loader.get_single_node(), yaml.MappingNode):
        return None
    for key, value in document.value:
        if takes_text(_option_of(key.value)):
            for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if isinstance(node, yaml.ScalarNode) and node.tag.startswith(_TAG) and node.tag != f"{_TAG}null":
                    node.tag = f"{_TAG}str"
    return loader.construct_document(document)

"""Undo what llama.cpp's converter does to a text encoder: it renames the tensors, and rearranges or shifts a few."""

import re
from typing import Any

from .packed import take_rows
from .reading import Contents

_INTERLEAVES_HEADS = ("llama", "mistral3")  # the two halves of each head of the queries and the keys
_ADDS_ONE_TO_NORMS = ("gemma2", "gemma3")
_ARCHITECTURES = ("t5", "t5encoder", "qwen2", "qwen2vl", "qwen3", "qwen3vl", *_INTERLEAVES_HEADS, *_ADDS_ONE_TO_NORMS)
# These make no part of an embedding: the rotary frequencies follow from the config, and the head predicts a next word.
_UNUSED = ("rope_freqs.weight", "output.weight")


def restored(contents: Contents, architecture: str | None, model: Any) -> Contents:
    """The tensors as transformers has them. Any that llama.cpp's names do not cover keeps its key."""
    if architecture not in _ARCHITECTURES or not any("blk." in key for each in contents for key in each):
        return contents
    config = model.config.get_text_config()
    names = _names(architecture, model, config.num_hidden_layers)
    plain, packed = dict(contents.plain), dict(contents.packed)
    for key in [*plain, *packed]:
        if architecture in _INTERLEAVES_HEADS and (match := re.search(r"\.attn_([qk])\.", key)):
            heads = config.num_attention_heads if match[1] == "q" else config.num_key_value_heads
            if key in plain:
                plain[key] = take_rows(plain[key], _halves_apart(len(plain[key]), heads))
            else:
                packed[key] = packed[key].select_rows(_halves_apart(packed[key].shape[0], heads))
        if architecture in _ADDS_ONE_TO_NORMS and key.endswith("norm.weight") and key in plain:
            plain[key] = plain[key].float() - 1

    def renamed(tensors: dict[str, Any]) -> dict[str, Any]:
        return {names.get(key, key): x for key, x in tensors.items() if key in names or key not in _UNUSED}

    return Contents(renamed(plain), renamed(packed))


def _names(architecture: str, model: Any, layers: int) -> dict[str, str]:
    """From llama.cpp's name of each parameter to the model's own."""
    import gguf

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, layers)
    names: dict[str, str] = {}
    for name, _ in model.named_parameters():
        of_the_language_model = re.sub(r"^(model\.|language_model\.)+", "", name)
        for spelling in (f"model.{of_the_language_model}", name):
            if (theirs := table.get_name(spelling, (".weight", ".bias"))) is not None:
                names.setdefault(theirs, name)
                break
    return names


def _halves_apart(rows: int, heads: int) -> list[range]:
    """The order that takes each head's even rows, and then its odd ones."""
    size = rows // heads
    order = (head * size + row for head in range(heads) for half in (0, 1) for row in range(half, size, 2))
    return [range(row, row + 1) for row in order]

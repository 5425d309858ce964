"""transformers stores some models under other names than they have, or in other pieces. Its own tables say how."""

import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.runtime.split.shards import Slices
from layerwise.runtime.weights.stored import Joins, Stored


def converted(module: nn.Module, found: Mapping[str, Stored]) -> dict[str, Stored]:
    """`found` under the model's names, as `from_pretrained` would load it. Nothing is read yet."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return dict(found)
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:  # before version 5, files have the model's own names
        return dict(found)
    model: Any = module
    loading: Any = core_model_loading
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, result = model.state_dict(), dict(found)
    groups: dict[str, list[tuple[str, str]]] = {}  # the stored names and their patterns, by what they first make
    for key in sorted(found, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name in state and pattern is None:
            result[name] = found[key]
        elif name in state:
            groups.setdefault(name, []).append((key, pattern))

    def convert(first: str, read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[groups[first][0][1]])
        for key, pattern in groups[first]:
            converter.add_tensor(first, key, pattern, partial(read, found[key]))
        try:
            made = converter.convert(first, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise LayerwiseError(f"The stored weights do not make up {first}: {error!s:.200}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(first: str, name: str, box: Slices) -> Tensor:
        return convert(first, Stored.whole)[name][box]

    for first in groups:
        with Joins() as joins:
            outlines = convert(first, joins.outline)
        for name, outline in outlines.items():  # what is more than joined is made whole, and then cut
            result[name] = joins.known.get(outline) or Stored(tuple(outline.shape), partial(read, first, name))
    return result

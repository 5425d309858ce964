"""Libraries' caches and hooks under fusion and CUDA graphs."""

import pytest
import torch
from language_models import FAMILIES, train_and_decode

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_language_model_trains_and_then_decodes_from_its_cache(family):
    train_and_decode(family, "cuda")

"""timm's optimizers give on split parameters what they give on whole ones, also across a checkpoint."""

import inspect
from unittest import mock

import pytest
from stored import Stored, assert_same, network, train
from thinning import soak

from layerwise import LayerwiseError
from layerwise.runtime.checkpoint import load, save
from layerwise.runtime.optimizers import CHECKED_IN_TIMM
from layerwise.runtime.ranks.groups import world

EXCHANGE = {"Adafactor", "AdafactorBigVision", "AdamP", "Lamb", "Lars", "Mars", "Muon", "NvNovoGrad", "SGDP"}
FEW = ("AdafactorBigVision", "AdamP", "Lamb", "Lion", "Lookahead", "Muon", "SGDW")
OTHER_SETTINGS = {  # each is tried on the optimizers that have it
    "foreach": True, "caution": True, "nesterov": True, "momentum": 0.9, "amsgrad": True, "centered": True,
    "trust_clip": True, "min_dim_size_to_factor": 2, "algo": "adamuon", "conv_mode": "batched",
}  # fmt: skip


def build(name, model, settings):
    import timm.optim

    if name == "Lookahead":
        return timm.optim.Lookahead(timm.optim.Lion(model.parameters(), 0.01), k=2)
    return getattr(timm.optim, name)(model.parameters(), lr=0.01, weight_decay=0.1, **settings)


def equal_to_whole(folder, names):
    import timm.optim

    for name in names:
        has = inspect.signature(getattr(timm.optim, name)).parameters
        for settings in ({}, {key: value for key, value in OTHER_SETTINGS.items() if key in has}):
            if name == "AdafactorBigVision":
                settings.pop("foreach", None)  # older releases of timm take it and then fail
            plain, model = network(), Stored(network(), 1)
            train(plain, build(name, plain, settings), range(4))
            optimizer = build(name, model, settings)
            with mock.patch.object(type(world()), "agree", autospec=True, side_effect=type(world()).agree) as agree:
                train(model, optimizer, range(2))
            assert settings or name in EXCHANGE or not agree.called, name
            if settings or name == "Lookahead":  # and on, under other cuts
                save(folder / name, model, optimizer)
                model = Stored(network(1), 2)
                optimizer = build(name, model, settings)
                load(folder / name, model, optimizer)
            train(model, optimizer, range(2, 4))
            assert_same(model.parameters(), plain.parameters(), f"{name} with {settings}")
    model = Stored(network(), 1)
    with pytest.raises(LayerwiseError, match=r"^timm\.optim\.adahessian\.Adahessian has not been checked"):
        train(model, timm.optim.Adahessian(model.parameters()), [0])


@pytest.mark.parametrize("names", [FEW, soak(CHECKED_IN_TIMM)], ids=["few", "all"])
def test_timms_optimizers(ranks, tmp_path, names):
    ranks(2).run(equal_to_whole, tmp_path, names)

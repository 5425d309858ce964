"""Importing layerwise leaves torch as it is, and each lasting patch goes in when it is first needed."""

import importlib
import json
import os
import subprocess
import sys
import types

import torch

import layerwise
from layerwise.runtime.weights.distribute import patch_for_split_tensors


def is_ours(item):
    if type(item) is property:
        return is_ours(item.fget) or is_ours(item.fset)
    if type(item) in (classmethod, staticmethod):
        return is_ours(item.__func__)
    if type(item) is types.FunctionType:  # `wraps` does not change its globals
        return item.__globals__.get("__name__", "").startswith("layerwise")
    return issubclass(type(item), type) and str(item.__module__).startswith("layerwise")


def patched_names():
    """The globals and class attributes in torch that are, or list, a function or class of layerwise's."""
    tables = [vars(module) for name, module in sys.modules.copy().items() if name.partition(".")[0] == "torch"]
    tables += [vars(item) for table in tables for item in table.values() if issubclass(type(item), type)]
    found = set()
    for table in tables:
        for name, item in list(table.items()):
            listed = (
                item if type(item) in (list, set, tuple) else dict.values(item) if issubclass(type(item), dict) else ()
            )
            if any(map(is_ours, (item, *listed))):
                found.add(name)
    return found


def stages():
    yield patched_names()
    os.environ["TORCHELASTIC_MAX_RESTARTS"] = "3"
    importlib.reload(layerwise)
    yield patched_names()
    layerwise.parallelize(torch.nn.Linear(2, 2), torch.ones(1, 2), cluster="cpu:1", strategy="data")
    yield patched_names()
    patch_for_split_tensors()
    yield patched_names()


def test_patches_go_in_only_when_needed():
    settings = os.environ | {"TORCHELASTIC_MAX_RESTARTS": "0"}
    printed = subprocess.check_output([sys.executable, __file__], env=settings, timeout=240)
    imported, restartable, parallel, split = map(set, json.loads(printed))
    assert imported == set()
    assert restartable == {"rendezvous"}
    assert parallel == {"rendezvous", "shutdown"}
    hooks = {"_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"}
    lists = {name for name in split if name.endswith("_foreach_supported_types")}  # torch has several names for them
    assert lists and split - lists == {*parallel, *hooks, "data"}


if __name__ == "__main__":
    print(json.dumps([sorted(names) for names in stages()]))

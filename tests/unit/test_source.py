"""What holds of the source as a whole."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

import layerwise

PACKAGE = Path(layerwise.__file__).parent


@pytest.fixture(scope="module")
def trees():
    """A fixture, since a capture in any other test may search the whole heap, and these would be most of it."""
    return {
        path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes())
        for pattern in ("*.py", "*/**/*.py")  # `**` alone does not enter the folders that are links
        for path in PACKAGE.glob(pattern)
    }


def type_names(tree):
    """A file's classes and aliases of types."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call):
            yield from re.findall(r"^[A-Z][a-z]\w*$", ast.unparse(node.targets[0]))


def test_the_name_of_a_type_has_one_meaning(trees):
    homes = defaultdict(list)
    for path, tree in trees.items():
        for name in type_names(tree):
            homes[name].append(path)
    assert homes["Rule"] == ["graph/factors.py"] and homes["Cluster"][0].startswith("cost_model/")
    assert {name: paths for name, paths in homes.items() if len(paths) > 1 and not name.startswith("_")} == {}


def operator_tests(tree):
    """Where a layer's operator or its name is compared, searched or looked up."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left=left, comparators=others):
                tested = [left, *others]
            case ast.Match(subject=one) | ast.Subscript(slice=one):
                tested = [one]
            case ast.Call(func=ast.Attribute(attr="get"), args=[one, *_]) if "TRAITS" not in ast.unparse(node):
                tested = [one]
            case ast.Attribute(value=ast.Attribute(attr="op_name") as one):
                tested = [one]
            case _:
                tested = []
        if any(isinstance(each, ast.Attribute) and each.attr in ("op", "op_name") for each in tested):
            yield ast.unparse(node)


def test_only_the_rules_tell_operators_apart(trees):
    found = {(path, text) for path, tree in trees.items() for text in operator_tests(tree)}
    assert ("graph/rules/patterns.py", "layer.op is aten.cat.default") in found
    assert {(path, text) for path, text in found if not path.startswith("graph/rules/")} == {
        ("graph/analysis.py", "counts[layer.op_name]"),  # numbers the layers' names
        ("graph/capture/tracer.py", "call.op is operators.cast"),  # before there is a layer
    }


def private_torch_names(tree):
    """Those that ruff's SLF001 does not see: imported, inherited or in a string."""
    samples = torch.nn.LSTM(1, 1), torch.ones(1), DTensor, torch.ops.aten.add.Tensor
    insides = {name for sample in samples for name in dir(sample) if re.match("_[a-z]", name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (path for path in paths if re.match(r"torch(\.\w+)*\._", path))
        elif isinstance(node, ast.Constant) and node.value in insides:
            yield node.value
        elif isinstance(node, ast.ClassDef) and re.search("Tensor|Module", " ".join(map(ast.unparse, node.bases))):
            yield from insides.intersection(each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute))


def test_private_torch_names_stand_in_one_package(trees):
    found = {(path, name) for path, tree in trees.items() for name in private_torch_names(tree)}
    assert {("_torch/__init__.py", "torch.utils._pytree"), ("_torch/modules.py", "_buffers")} <= found
    assert {(path, name) for path, name in found if not path.startswith("_torch/")} == set()

"""What holds of the source as a whole."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import layerwise

PACKAGE = Path(layerwise.__file__).parent
TREES = {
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


def test_the_name_of_a_type_has_one_meaning():
    homes = defaultdict(list)
    for path, tree in TREES.items():
        for name in type_names(tree):
            homes[name].append(path)
    assert homes["Rule"] == ["graph/factors.py"] and homes["Cluster"][0].startswith("cost_model/")
    assert {name: paths for name, paths in homes.items() if len(paths) > 1 and not name.startswith("_")} == {}

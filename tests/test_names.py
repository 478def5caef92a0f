"""One idea for each name."""

import ast
from collections import Counter

from tests.support import ROOT

MODULES = list((ROOT / "lmshard").rglob("*.py"))


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in MODULES if path.name != "torch.py"]  # which mirrors the reader
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []

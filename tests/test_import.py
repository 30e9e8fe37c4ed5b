"""The package's names load on first use."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import pn_torch as pn


def test_each_name_is_the_one_that_type_checkers_see():
    tree = ast.parse(Path(pn.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    homes = {alias.name: line.module for line in block.body for alias in line.names}
    assert sorted(homes) == sorted(pn.__all__) and set(homes) <= set(dir(pn))
    for name, home in homes.items():
        assert getattr(pn, name) is getattr(importlib.import_module(home), name)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'integrat'"):
        pn.integrat  # noqa: B018


def test_nothing_loads_before_it_is_used():
    code = """
import sys, pn_torch as pn
assert not {"torch", "scipy"} & set(sys.modules)
pn.Uniform(0, 1).sample(2)
assert not {"botorch", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)

import pytest
import torch

import pn_torch as pn


@pytest.fixture(autouse=True)
def _names_in_docstrings(doctest_namespace):
    doctest_namespace.update(pn=pn, torch=torch)

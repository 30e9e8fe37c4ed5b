import pytest
import torch

# The matrices in the tests are small, and the test command runs one process per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

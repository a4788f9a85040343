"""The tests of `make gpu`. They need torch and no engine. With no GPU they run on the CPU."""

import pytest
import torch


@pytest.fixture(scope="session")
def place():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

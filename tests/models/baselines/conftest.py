import pytest
import torch

from driprec.training.devices import fork_seeded_rng


@pytest.fixture(autouse=True)
def seeded_layers():
    with fork_seeded_rng(0, torch.device("cpu")):
        yield

"""Device selection, transfers and seeding."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from driprec.errors import ParameterError
from driprec.runtime.backend import validate_device


def resolve_device(name: str, on_cluster: bool = False) -> torch.device:
    """Return the training device. "auto" selects CUDA if it is available."""
    if name == "cuda" and on_cluster:
        raise ParameterError("`ray` runs on the cluster's CPUs. Omit it, or set `device` to cpu.", "device", name)
    if name == "auto" and not on_cluster and torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device(validate_device(name))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators, from which its layers draw, and restore them on exit."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield

import importlib.util
import os

import pytest

# Under .ci/run a missing torch is a failure.
if importlib.util.find_spec("torch") is None and not os.environ.get("LPEMU_REQUIRE_ALL"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def normal():
    """Seeded tensors, in bf16 unless another dtype is given."""
    import torch

    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16, scale=1: (scale * torch.randn(shape, generator=generator)).to(
        dtype
    )

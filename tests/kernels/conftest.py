import pytest

from lpemu.kernels.build import find_compiler
from lpemu.kernels.errors import Unavailable
from lpemu.kernels.runner import device_name


@pytest.fixture(scope="session")
def compiler(require):
    """The compiler of a back end. Without it the test is skipped, or under .ci/run fails."""

    def compiler(backend):
        try:
            return find_compiler(backend)
        except Unavailable as missing:
            require(False, str(missing))

    return compiler


@pytest.fixture(scope="session", params=["gfx1250-host", "gfx950-host", "gfx942-host", "sm90-cuda"])
def device(request, compiler):
    """An arch and a back end that can run here. A GPU is never required."""
    arch, backend = request.param.split("-")
    try:
        device_name(backend)
    except Unavailable as missing:
        pytest.skip(str(missing))
    compiler(backend)
    return arch, backend

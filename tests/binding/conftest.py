import pytensor
import pytest

from tests.oracle import QUICK


@pytest.fixture(autouse=True, scope="module")
def _uncompiled():
    """PyMC compiles nothing here, unless a test names a back end."""
    with pytensor.config.change_flags(mode=QUICK, cxx=""):
        yield

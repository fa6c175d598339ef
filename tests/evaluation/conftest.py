import pytest

from driprec.models.registry import get_registry


@pytest.fixture
def fresh_registry():
    """Reloads entry points, and removes the methods that the test registers."""
    get_registry.cache_clear()
    yield
    get_registry.cache_clear()

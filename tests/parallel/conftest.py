import pytest
from ray_cluster import can_create_namespace, start_cluster


@pytest.fixture(scope="module")
def cluster():
    if not can_create_namespace():
        pytest.skip("needs a network namespace: Linux, unshare and ip")
    with start_cluster() as running_cluster:
        yield running_cluster

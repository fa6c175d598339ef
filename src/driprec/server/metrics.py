"""Prometheus metrics. Every label comes from a fixed set, so none can contain an id."""

import os
from itertools import product

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from driprec.runtime.state import BASES

SHARED_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

REQUESTS = Histogram("drip_request_seconds", "Response time.", ["route", "status"], buckets=_LATENCY_BUCKETS)
GROUPS = Histogram("drip_group_size", "Requests in one ranking call.", ["lane"], buckets=(1, 2, 4, 8, 16, 32))
TRAINED = Gauge("drip_model_trained_seconds", "When the live model was trained.", multiprocess_mode="mostrecent")

# Every counter is exported as 0 from the start, so that an alert on its increase sees the first event.
_LISTS = Counter("drip_lists", "Lists, by the basis of their first row, or empty.", ["basis"])
LISTS = {basis: _LISTS.labels(basis) for basis in (*BASES, "empty")}
_RELOADS = Counter("drip_reloads", "Replaced files, accepted or refused.", ["file", "result"])
RELOADS = {labels: _RELOADS.labels(*labels) for labels in product(("model", "allow", "deny"), ("accepted", "refused"))}


def render_metrics() -> bytes:
    if SHARED_DIRECTORY_VARIABLE not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    return generate_latest(registry)

"""Holds a head and a worker node, and prints the worker's process id. Each line of input starts a new worker.

`ray start` refuses to add a node while Ray is kept to loopback, so the nodes come from Ray's own test cluster.
"""

import sys

from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "object_store_memory": 500_000_000}

cluster = Cluster(initialize_head=True, head_node_args=NODE | {"gcs_server_port": 6379, "include_dashboard": False})
while True:
    print(cluster.add_node(**NODE).all_processes["raylet"][0].process.pid, flush=True)
    if not sys.stdin.readline():
        break

"""A Ray cluster on loopback: a head that runs no work, and two nodes of one core. It lasts until its input closes."""

import json
import sys

from tightrope.distributed.cluster import kept_to_loopback

with kept_to_loopback():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20)
    workers = [cluster.add_node(num_cpus=1, object_store_memory=100 << 20) for _ in range(2)]
try:
    raylets = [worker.all_processes["raylet"][0].process.pid for worker in workers]
    print(json.dumps({"address": cluster.address, "raylets": raylets}), flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()

"""A Ray cluster on loopback: a head that runs no work, and two nodes of one core. It lasts until its input closes."""

import json
import socket
import sys
from contextlib import ExitStack

from tightrope.distributed.cluster import kept_to_loopback

AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")


def node_settings():
    """With its agents' ports given, a node does not wait for them to start, which times out on a busy machine."""
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in AGENT_PORTS}
        return {"object_store_memory": 100 << 20} | {name: each.getsockname()[1] for name, each in ports.items()}


with kept_to_loopback():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, **node_settings())
    workers = [cluster.add_node(num_cpus=1, **node_settings()) for _ in range(2)]
try:
    raylets = [worker.all_processes["raylet"][0].process.pid for worker in workers]
    print(json.dumps({"address": cluster.address, "raylets": raylets}), flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()

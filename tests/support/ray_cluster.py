"""A Ray cluster of two nodes on loopback, in a process of its own. It prints its address, and ends with its input."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def loopback_ray():
    """The environment in which Ray talks to nothing but this machine."""
    with tempfile.TemporaryDirectory() as home:  # its sockets' paths must be short
        # With a cluster file in HOME, Ray asks no cloud's metadata service. Without clusters, it stays on loopback.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield os.environ | {"HOME": home, "RAY_TMPDIR": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def two_nodes():
    """The cluster's address, and the environment for its clients."""
    with loopback_ray() as environment:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
        with subprocess.Popen([sys.executable, __file__], **options) as process:
            yield process.stdout.readline().strip(), environment


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()

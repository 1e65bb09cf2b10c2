"""Two Ray nodes on loopback, of one CPU each. Prints the address, and at a line of input loses a node."""

import os
import sys
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

# As in `core/cluster/private.py`: the file stops the metadata probe, and the variables keep Ray on loopback.
assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"

cluster = Cluster(enable_token_auth=True)
options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
nodes = [cluster.add_node(**options, temp_dir=sys.argv[1]), cluster.add_node(**options)]
print(cluster.address, flush=True)
if sys.stdin.readline():
    raylets = [psutil.Process(node.all_processes["raylet"][0].process.pid) for node in nodes]
    actors = [[child for child in raylet.children() if child.name().startswith("ray::Rollout")] for raylet in raylets]
    print(*map(len, actors), flush=True)
    cluster.remove_node(nodes[1], allow_graceful=False)
    sys.stdin.read()
cluster.shutdown()

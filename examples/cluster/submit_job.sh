#!/bin/bash
# Submits a run to a Ray cluster as a job. The driver runs on the head, which needs no GPU.
#
#   export RAY_AUTH_TOKEN=...     # the cluster's
#   examples/cluster/submit_job.sh experiment=gpu learner.ranks=16 rollout.actors=16 ray.nodes=3
#
# Run it on the head, in a folder that every node has at the same path. The head needs `ray[default]`, and its
# dashboard: `ray_node.sh head HOST:PORT --include-dashboard=true`. `ray job stop ID` saves the run, and the same
# command resumes it.
set -euo pipefail

: "${RAY_AUTH_TOKEN:?set it to the token that the cluster was started with}"
export RAY_AUTH_MODE=token

# The head's own HOME is a temporary one. And by default, `ray job stop` kills a job 3 seconds after asking it to stop.
runtime_env=$(python -c '
import json, os
print(json.dumps({"env_vars": {"HOME": os.environ["HOME"], "RAY_JOB_STOP_WAIT_TIME_S": "900"}}))')

# With --working-dir, Ray would run it in a temporary copy of this folder, and the run folder would be lost.
exec ray job submit --address="${RAY_DASHBOARD:-http://127.0.0.1:8265}" --runtime-env-json="$runtime_env" -- \
    env --chdir="$PWD" python -m ninefold run ray.address=auto "$@"

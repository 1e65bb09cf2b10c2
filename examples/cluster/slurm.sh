#!/bin/bash
# Runs Ninefold under Slurm: Ray's head and the driver on a node with no GPU, and ranks and actors on two GPU nodes.
# Before the time limit the run saves and is queued again, and it then resumes.
#
#   sbatch examples/cluster/slurm.sh experiment=gpu learner.ranks=16 rollout.actors=16 run_dir=/shared/run
#
# Submit it from the checkout, with the Python environment active. Set the partitions and sizes for your site.
#
#SBATCH --job-name=ninefold
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# B: sends the signal to this script alone, since the ranks must live to save. Allow for one step and one checkpoint.
#SBATCH --signal=B:USR1@900
#SBATCH --partition=cpu --nodes=1 --ntasks=1 --cpus-per-task=8 --mem=64G
#SBATCH hetjob
#SBATCH --partition=gpu --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0
set -euo pipefail

# Slurm runs a copy of this script, so its neighbour is found from where it was submitted.
ray_node=${RAY_NODE:-$SLURM_SUBMIT_DIR/examples/cluster/ray_node.sh}
workers=$SLURM_JOB_NUM_NODES_HET_GROUP_1
host=${HEAD_ADDRESS:-$(hostname --ip-address | cut -d ' ' -f 1)}
# Jobs that share the head's machine need different ports.
address=$host:$((20000 + SLURM_JOB_ID % 10000))

# A new token for each attempt. It travels in the environment, where other users cannot read it.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

ready=$(mktemp)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; rm "$ready"' EXIT

READY_FILE=$ready "$ray_node" head "$address" &
head=$!
until [[ -s $ready ]]; do
    # This fails, and so ends the job, if the head has exited.
    kill -0 "$head"
    sleep 1
done
srun --het-group=1 --export=ALL --cpu-bind=none "$ray_node" worker "$address" &

python -m ninefold run "ray.address=$address" "ray.nodes=$((workers + 1))" "$@" &
driver=$!

# The driver is signalled only once, since a second signal would not let it finish saving.
out_of_time=false
trap 'trap "" USR1 TERM; kill -TERM "$driver" || true; out_of_time=true' USR1
trap 'trap "" USR1 TERM; kill -TERM "$driver" || true' TERM

# A signal ends a wait early, and the second wait then gives the driver's own status.
status=0
wait "$driver" || { wait "$driver" || status=$?; }

# 143 is the status of a run that has stopped for SIGTERM.
if $out_of_time && ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

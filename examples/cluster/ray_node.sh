#!/bin/bash
# Runs one node of a Ray cluster until it gets SIGTERM, with a token, no usage statistics and no metadata probe.
#
#   export RAY_AUTH_TOKEN=...                    # the same on every node
#   ray_node.sh head HOST:PORT [OPTION...]       # on HOST, which needs no GPU and takes no work
#   ray_node.sh worker HOST:PORT [OPTION...]     # on each node with GPUs
#
# The options are those of `ray start`. If READY_FILE is set, that file is written once the node is up.
# docs/placement.md has the rest.
set -euo pipefail

usage="usage: ray_node.sh head|worker HOST:PORT [OPTION...]"
role=${1:?$usage}
address=${2:?$usage}
shift 2
: "${RAY_AUTH_TOKEN:?anyone who can reach a cluster with no token can run code on it}"
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
if [[ $address == 127.* ]]; then
    # Despite its name, this is what keeps every listener on loopback. Ray then refuses to start a worker.
    export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
fi

# Ray keeps its sockets here, so the path must be short. Its own logs go too, since they may hold secrets.
scratch=$(mktemp -d /tmp/nf-XXXXXX)
trap 'rm -rf "$scratch"' EXIT

case $role in
head)
    # Without this file in its HOME, the head asks cloud metadata addresses where it is, even with statistics off.
    echo '{}' >"$scratch/ray_bootstrap_config.yaml"
    export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
    export HOME=$scratch
    options=(--head --node-ip-address="${address%:*}" --port="${address##*:}" --num-cpus=0 --num-gpus=0)
    # The dashboard takes jobs, so it is off unless asked for, and then only on loopback.
    options+=(--include-dashboard=false --dashboard-host=127.0.0.1)
    ;;
worker)
    options=(--address="$address")
    ;;
*)
    echo "$usage" >&2
    exit 2
    ;;
esac

ray start --block --disable-usage-stats --temp-dir="$scratch" "${options[@]}" "$@" &
ray=$!
# `ray stop` would also end any other Ray of this user's on the machine.
trap 'kill "$ray"; wait "$ray" || true; exit 0' TERM INT
if [[ -n ${READY_FILE:-} ]]; then
    # Ray writes this file once the node is up.
    until [[ -e $scratch/ray_current_cluster ]]; do
        kill -0 "$ray"
        sleep 1
    done
    echo ready >"$READY_FILE"
fi
wait "$ray"

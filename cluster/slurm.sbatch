#!/usr/bin/env bash
# Starts Ray on the allocation's nodes, runs one raycap command on it, and ends with that command's status.
# With raycap's environment active, and on a file system that the nodes share:
#   sbatch cluster/slurm.sbatch run jobs/instructblip.yaml --data /shared/rocov2 --out /shared/runs/xl
# A job that is requeued, or sent again after its time limit, resumes.
#
#SBATCH --job-name=raycap
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

if (($# == 0)); then
  echo "Usage: sbatch cluster/slurm.sbatch run|sweep JOB [OPTION...]" >&2
  exit 2
fi

# The token lives in the environment of this job's processes, and in no file or command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node, which is the head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
host=$(getent ahostsv4 "${nodes[0]}" | awk '!/^127\./ && !seen++ {print $1}')
host=${RAYCAP_HEAD_IP:-${host:?The head has no address of its own. Set RAYCAP_HEAD_IP.}}
port=$((20000 + SLURM_JOB_ID % 10000))

# `ray stop` would end other people's Ray on a shared node. These steps end with the job instead.
steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT
start() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
    ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
  steps+=($!)
}

await_nodes() {
  timeout 600 python - "$host" "$port" "$1" <<'PYTHON'
import socket, sys, time

import ray

host, port, wanted = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
while True:
    with socket.socket() as probe:
        if probe.connect_ex((host, port)) == 0:
            break
    time.sleep(1)
ray.init(address=f"{host}:{port}", logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < wanted:
    time.sleep(1)
PYTHON
}

start "${nodes[0]}" --head --node-ip-address="$host" --port="$port" --dashboard-host=127.0.0.1 \
  --temp-dir="/tmp/ray-$SLURM_JOB_ID"
await_nodes 1
for node in "${nodes[@]:1}"; do
  start "$node" --address="$host:$port"
done
# raycap sizes its steps by the nodes that are there when it starts.
await_nodes "${#nodes[@]}"

raycap "$@" --address "$host:$port"

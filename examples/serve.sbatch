#!/bin/bash
# Serves a pool on the nodes of a Slurm job, with baton and vllm on PATH. The job's output says how to reach it.
#   sbatch serve.sbatch pool.yaml
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=08:00:00
#SBATCH --no-kill
#SBATCH --signal=B:TERM@300
set -euo pipefail

# With exec, the signal that Slurm sends five minutes before the limit reaches baton, which drains the pool.
exec baton up "$@" --on slurm

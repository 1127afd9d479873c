#!/bin/bash
# Runs a sweep on the nodes of a Slurm job, with baton and vllm on PATH:
#   sbatch sweep.sbatch sweep.yaml
#   sbatch --nodes=2 --gpus-per-node=2 sweep.sbatch sweep.yaml --srun-args '--container-image=IMAGE'
# If it is cancelled or its time runs out, submit it again from the same folder, and it resumes.
#SBATCH --job-name=baton-sweep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120
set -euo pipefail

# With exec, the signal that Slurm sends two minutes before the limit reaches baton, which stops its engines.
exec baton sweep "${1:-sweep.yaml}" --on slurm "${@:2}"

#!/bin/bash
# Runs a sweep on one SLURM node, with baton and vllm on PATH:
#   sbatch sweep.sbatch sweep.yaml
# If time runs out, submit it again from the same folder, and it resumes.
#SBATCH --job-name=baton-sweep
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# With exec, the signal that SLURM sends two minutes before the limit reaches baton, which stops its engines.
exec baton sweep "${1:-sweep.yaml}" --on local

#!/usr/bin/env bash
# Runs the tests on a real Slurm. Arguments go to pytest; with no path among them, all of e2e/slurm runs.
set -euo pipefail
cd "$(dirname "$0")/../.."
[[ -x .venv/bin/pytest ]] || scripts/setup
CANNOT_HOST=3
e2e/slurm/install.sh || {
  (($? == CANNOT_HOST)) && [[ -z ${CI:-} ]] || exit 1
  echo "SKIPPED: the Slurm tests in e2e/slurm." >&2
  exit 0
}
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile its imports afresh
PATH=$PWD/.venv/bin:$PATH exec e2e/slurm/slurm.sh pytest --override-ini testpaths=e2e/slurm --timeout 900 "$@"

#!/usr/bin/env bash
# Installs the clients that test_clients.py runs, in a virtualenv of their own under $BATON_ENGINES_DIR, and prints
# the path of its Python. None of them needs torch.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
venv=${BATON_ENGINES_DIR:-$HOME/.cache/baton/engines}/clients
packages=(openai-agents==0.30.0 openai==3.76.1 'lm-eval[api]==0.4.13' datasets==5.2.0 transformers==5.27.1)

mkdir -p "$(dirname "$venv")"
exec 9>"$venv.lock"
flock 9
uv=$root/.venv/bin/uv
[[ -x $venv/bin/python ]] || "$uv" venv --quiet --clear --python "$root/.venv/bin/python" "$venv"
"$uv" pip install --quiet --python "$venv" "${packages[@]}"
echo "$venv/bin/python"

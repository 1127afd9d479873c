#!/usr/bin/env bash
# Installs what slurm.sh needs. If this machine cannot host it, it says why and exits with status 3.
set -euo pipefail
if ((EUID != 0)) || ! command -v apt-get >/dev/null || ! unshare --net --mount --pid --fork true 2>/dev/null; then
  echo "The test Slurm needs root on Debian, and the right to create namespaces." >&2
  exit 3
fi
missing=()
for package in iproute2 munge slurm-client slurmctld slurmd; do
  [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
  echo "Installing the system packages ${missing[*]}" >&2
  apt-get -qq -o DPkg::Lock::Timeout=300 update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >/dev/null
fi

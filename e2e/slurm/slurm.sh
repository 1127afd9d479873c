#!/usr/bin/env bash
# Runs a command beside a real Slurm of two nodes, n1 and n2. It needs root, and what install.sh installs.
#
#   e2e/slurm/slurm.sh srun --nodes 2 hostname
#
# The command runs on a login node. Each node has its own host name, address and processes, and four GPUs that are only
# names. All share this machine's files. Nothing has a link to this machine's network, and everything ends with the command.
set -euo pipefail
[[ $1 == --inside ]] || exec unshare --net --uts --pid --fork --mount-proc --kill-child "$0" --inside "$@"
shift

dir=$(mktemp --directory)
trap 'rm -rf "$dir"' EXIT
export SLURM_CONF=$dir/slurm.conf
mkdir "$dir/state"
(umask 077 && head -c 1024 /dev/urandom >"$dir/key")

cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$dir/munge
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmdPidFile=$dir/%n.pid
SlurmctldPidFile=$dir/controller.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=32 RealMemory=64000
NodeName=n1 Gres=gpu:4
NodeName=n2 Gres=gpu:h100:4
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
for index in 0 1 2 3; do mknod "$dir/gpu$index" c 1 3; done # Slurm wants a device for each, and /dev/null will do
cat >"$dir/gres.conf" <<CONF
NodeName=n1 Name=gpu File=$dir/gpu[0-3]
NodeName=n2 Name=gpu Type=h100 File=$dir/gpu[0-3]
CONF

printf '%s\n' '127.0.0.1 localhost' '10.99.0.100 login' '10.99.0.1 n1' '10.99.0.2 n2' >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts
mount -t tmpfs none /run # for the names of the nodes' networks
hostname login
ip link set lo up
ip link add switch type bridge
ip address add 10.99.0.100/24 dev switch
ip link set switch up

# `ip link set NODE down` pulls a node's cable.
start_node() {
  local node=n$1
  ip netns add "$node"
  ip link add "$node" type veth peer name eth0 netns "$node"
  ip link set "$node" master switch up
  ip -n "$node" address add "10.99.0.$1/24" dev eth0
  ip -n "$node" link set eth0 up
  ip -n "$node" link set lo up
  # The shell stays as the node's first process, to reap orphans.
  nsenter --net="/run/netns/$node" unshare --uts --pid --fork --mount-proc --kill-child \
    bash -c 'hostname "$0"; slurmd -D & wait' "$node" &
}

wait_for() {
  until "$@"; do
    ((SECONDS < 120)) || { cat "$dir/log" >&2 && exit 1; }
    sleep 0.2
  done
}
nodes_are_idle() { [[ $(sinfo --noheader --states idle --responding --format %D 2>/dev/null) == 2 ]]; }

munged --foreground --force --key-file "$dir/key" --socket "$dir/munge" --pid-file "$dir/munge.pid" --seed-file "$dir/seed" \
  >"$dir/log" 2>&1 &
wait_for test -S "$dir/munge"
{
  slurmctld -D -c &
  start_node 1
  start_node 2
} >>"$dir/log" 2>&1
wait_for nodes_are_idle
"$@"

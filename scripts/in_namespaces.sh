#!/usr/bin/env bash
# Runs a command as the two ranks of an Open MPI job, each in a network namespace of its own, so that they talk over TCP
# as two hosts would. Rank 0 has the address 10.77.0.1. It needs root and iproute2.
#
#     scripts/in_namespaces.sh [MPIRUN_FLAG...] COMMAND [ARGUMENT...]
#
# With CUT_AFTER_SEC, the link between them is cut after that many seconds.
set -euo pipefail

work=$(mktemp -d)
prefix=helio$$
# shellcheck disable=SC2329  # The trap calls it.
cleanup() {
    for host in 1 2; do
        ip netns pids "$prefix-$host" | xargs --no-run-if-empty kill -KILL || true
        ip netns delete "$prefix-$host"
    done
    rm -rf "$work"
}
for host in 1 2; do ip netns add "$prefix-$host"; done
trap cleanup EXIT

ip link add wire netns "$prefix-1" type veth peer name wire netns "$prefix-2"
for host in 1 2; do
    ip -n "$prefix-$host" address add "10.77.0.$host/24" dev wire
    ip -n "$prefix-$host" link set lo up
    ip -n "$prefix-$host" link set wire up
done

# This stands in for ssh. Open MPI tells hosts apart by their names.
cat >"$work/agent" <<AGENT
#!/bin/sh
shift
exec ip netns exec $prefix-2 unshare --uts sh -c "hostname second; \$*"
AGENT
chmod +x "$work/agent"

if [[ ${CUT_AFTER_SEC:-} ]]; then
    ip netns exec "$prefix-2" sh -c "sleep $CUT_AFTER_SEC; ip link set wire down" &
fi

status=0
ip netns exec "$prefix-1" mpirun --allow-run-as-root --bind-to none --host 10.77.0.1,10.77.0.2 -n 2 \
    --mca plm_rsh_agent "$work/agent" --mca pml ob1 --mca btl self,tcp \
    --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire "$@" || status=$?
echo "$(ip netns exec "$prefix-1" cat /sys/class/net/wire/statistics/tx_bytes) bytes left rank 0's namespace" >&2
exit "$status"

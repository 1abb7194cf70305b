# The first process of a lab node. `node.rs` starts it in new namespaces, with images to import.
set -eu
echo "$NODE" >/proc/sys/kernel/hostname

# Version 1's hierarchies are mounted afresh, so that pods count against this process's own limits.
if [ -d /sys/fs/cgroup/unified ] && [ -z "${REMOUNTED:-}" ]; then
    REMOUNTED=1 exec unshare --cgroup bash "$0" "$@"
fi
mounts=$(cat /proc/mounts)
while read -r _ place kind options _; do
    if [ "$kind" = cgroup ]; then
        umount "$place"
        mount -t cgroup -o "$options" cgroup "$place"
    fi
    case $kind in cgroup*) mkdir -p "$place$CGROUP" ;; esac
done <<<"$mounts"

for place in /run /var/lib /var/log; do
    mount -t tmpfs tmpfs "$place"
done

# The kubelet would write these for the whole host, unless it finds the values that it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

containerd --config containerd.toml &
# ctr waits for the socket to be there, but gives up if that does not listen yet.
for _ in $(seq 60); do ctr version >/dev/null && break; sleep 1; done
for image; do
    ctr --connect-timeout 60s -n k8s.io images import "$image"
done
"$KUBELET" --config kubelet.json --kubeconfig "$KUBECONFIG" --node-ip "$ADDRESS" &
wait

# shellcheck shell=bash
# QEMU guests with Soft-RoCE: real verbs on a machine with no RDMA card. Source setup.sh first.
#
# A guest has three links, each to the other guest alone: a plain one, and one for each of its two
# cards. It sees this machine's /usr read-only. It is the proxy command of an SSH connection over a
# serial port, so it opens no port here and ends with that ssh.

GUEST_FILES=$CACHE/guest
GUEST_MODULES=(virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay crc32_generic rdma_rxe sch_plug)

# unpack_packages DIR PKG...: unpacks the packages, and what they need that this machine lacks.
# Installing them would start an SSH server, and could replace the user's own QEMU.
unpack_packages() {
  local into=$1 deb wanted
  shift
  mkdir -p "$into"/{debs,usr/{bin,sbin,lib}}
  ln -s usr/{bin,sbin,lib} "$into"
  mapfile -t wanted < <(apt-get -s install --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }')
  (cd "$into/debs" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@" "${wanted[@]}")
  for deb in "$into"/debs/*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$into"
  done
  rm -r "$into/debs"
}

# unpack_kernel DIR: leaves Debian's kernel at DIR/vmlinuz, and the guests' modules in DIR/initramfs.
unpack_kernel() {
  local into=$1 package release module number=100
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
  release=${package#linux-image-}
  mkdir -p "$into"/{kernel,initramfs/modules}
  (cd "$into/kernel" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
  ln -s usr/lib "$into/kernel/lib"
  mkdir -p "$into/kernel/usr/lib"
  dpkg-deb --fsys-tarfile "$into"/kernel/*.deb | tar -x --keep-directory-symlink -C "$into/kernel"
  mv "$into/kernel/boot/vmlinuz-$release" "$into/vmlinuz"
  "$into/root/sbin/depmod" -b "$into/kernel" "$release"
  # Numbered in the order in which they load.
  "$into/root/sbin/modprobe" -C /dev/null -d "$into/kernel" -S "$release" --show-depends -a "${GUEST_MODULES[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
    mv "$module" "$into/initramfs/modules/$((number++))-${module##*/}"
  done
  rm -r "$into/kernel"
}

# Downloads QEMU, a kernel and the guests' programs into $GUEST_FILES.
need_guest_files() {
  need_packages iproute2 openssh-client util-linux
  [[ -d $GUEST_FILES ]] && return
  if [[ $(uname -m) != x86_64 ]] || ! grep -qx ID=debian /etc/os-release; then
    echo "The guests need Debian 12 or later on x86-64. Elsewhere, name two hosts with RDMA cards." >&2
    return 1
  fi
  (
    flock 9
    [[ -d $GUEST_FILES ]] && exit
    echo "Downloading QEMU and a kernel" >&2
    scratch=$(mktemp -d "$GUEST_FILES.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    as_root apt-get -qq update >&2
    unpack_packages "$scratch/root" qemu-system-{x86,common,data} seabios kmod \
      busybox-static ibverbs-providers openssh-server
    ln -sf ../bin/kmod "$scratch/root/sbin/depmod"
    ln -sf ../bin/kmod "$scratch/root/sbin/modprobe"
    unpack_kernel "$scratch"
    cp "$scratch/root/bin/busybox" "$scratch/initramfs"
    chmod 755 "$scratch"
    mv "$scratch" "$GUEST_FILES"
  ) 9>"$GUEST_FILES.lock"
}

# make_initramfs DIR: with the init script, and keys that last for one run.
make_initramfs() {
  local run=$1
  cp -r "$GUEST_FILES/initramfs" "$run"
  cp "$ROOT/scripts/lib/guest-init" "$run/initramfs/init"
  ssh-keygen -q -t ed25519 -N '' -f "$run/initramfs/host_key"
  ssh-keygen -q -t ed25519 -N '' -f "$run/key"
  cp "$run/key.pub" "$run/initramfs/authorized_keys"
  echo "* $(<"$run/initramfs/host_key.pub")" >"$run/known_hosts"
  (cd "$run/initramfs" && find . | ./busybox cpio -o -H newc -R 0:0 2>/dev/null) >"$run/initrd"
}

# qemu_command DIR NUMBER PROGRAMS: prints the command that runs a guest, with SSH on its standard streams.
qemu_command() {
  local run=$1 number=$2 programs=$3 qemu=$GUEST_FILES/root share link listens=off
  ((number == 1)) && listens=on
  local command=(
    setpriv --pdeathsig KILL nice env
    LD_LIBRARY_PATH="$qemu/usr/lib/x86_64-linux-gnu" QEMU_MODULE_DIR="$qemu/usr/lib/x86_64-linux-gnu/qemu"
    "$qemu/usr/bin/qemu-system-x86_64" -L "$qemu/usr/share/qemu" -L "$qemu/usr/share/seabios"
    # No KVM: inside some virtual machines it opens, and its guests never boot.
    # UCX needs SSE4.1, which QEMU's default processor lacks.
    -nodefaults -display none -no-reboot -machine q35 -accel tcg -cpu max -smp 1 -m 2048
    -kernel "$GUEST_FILES/vmlinuz" -initrd "$run/initrd"
    -append "console=ttyS0 quiet panic=-1 mitigations=off number=$number"
    -serial "file:$run/console$number" -monitor "unix:$run/monitor$number,server=on,wait=off"
    -device virtio-serial -chardev "stdio,id=ssh,signal=off" -device "virtserialport,chardev=ssh"
  )
  for link in 0 1 2; do
    command+=(
      -netdev "stream,id=eth$link,server=$listens,addr.type=unix,addr.path=$run/link$link"
      -device "virtio-net-pci,netdev=eth$link,romfile=,mac=52:54:00:00:0$link:0$number"
    )
  done
  for share in usr:/usr "packages:$qemu" "programs:$programs" "nixl:$CACHE/nixl"; do
    command+=(-virtfs "local,mount_tag=${share%%:*},path=${share#*:},readonly=on,security_model=none,multidevs=remap")
  done
  echo "exec ${command[*]@Q}"
}

# boot_guests DIR PROGRAMS: starts two guests as background jobs, with the folder PROGRAMS at
# /opt/kvferry. `ssh -F DIR/ssh_config HOST` then reaches 10.77.0.1 and 10.77.0.2, and nothing else.
# Tests pull cables through QEMU's monitors, at DIR/monitor1 and DIR/monitor2.
boot_guests() {
  local run=$1 programs=$2 number link masters=()
  make_initramfs "$run"
  mkdir -p "$programs/nixl"
  cat >"$run/ssh_config" <<END
User root
IdentityFile $run/key
IdentitiesOnly yes
UserKnownHostsFile $run/known_hosts
BatchMode yes
ControlPath $run/%h
ProxyCommand false
END
  for number in 1 2; do
    qemu_command "$run" "$number" "$programs" >"$run/qemu$number"
    setpriv --pdeathsig TERM ssh -F "$run/ssh_config" -MN -o ProxyCommand="sh $run/qemu$number" "10.77.0.$number" &
    masters[number]=$!
    # The second guest plugs into the first one's sockets.
    for link in 0 1 2; do
      await_guest "$run" "$number" $! "$run/link$link"
    done
  done
  for number in 1 2; do
    await_guest "$run" "$number" "${masters[number]}" "$run/10.77.0.$number"
  done
}

# await_guest DIR NUMBER PID SOCKET: waits until the socket exists.
await_guest() {
  local deadline=$((SECONDS + 600))
  until [[ -S $4 ]]; do
    if ! kill -0 "$3" 2>/dev/null || ((SECONDS > deadline)); then
      echo "Guest $2 did not boot. Its console ends:" >&2
      tail -n 20 "$1/console$2" >&2
      return 1
    fi
    sleep 0.2
  done
}

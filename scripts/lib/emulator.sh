# shellcheck shell=bash
# The emulated GPU (docs/emulator.md). Source it after setup.sh.

# Builds the emulated driver, and sets EMULATOR to the folder that has its libraries and
# emulated-smi.
need_emulator() {
  command -v cc >/dev/null || need_packages gcc libc6-dev || return
  need_rust || return
  # With a target folder and a profile of its own, it neither waits for a build of the workspace nor
  # is rebuilt by one. Cargo's lock on the folder makes concurrent callers take turns.
  local target=$ROOT/target/emulator name
  (
    cd "$ROOT" &&
      CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=3 \
        cargo build --quiet --release --locked -p kvferry-gpu-emulator --target-dir "$target"
  ) </dev/null >&2 || return

  EMULATOR=$target/driver
  mkdir -p "$EMULATOR" || return
  # One library has both the driver's functions and NVML's. cudarc tries libcuda.so first, where a
  # real driver would otherwise win.
  for name in libcuda.so.1 libcuda.so libnvidia-ml.so.1; do
    link_once ../release/libkvferry_gpu_emulator.so "$EMULATOR/$name" || return
  done
  link_once ../release/emulated-smi "$EMULATOR/emulated-smi"
}

# Makes every program that is started after this load the emulated driver. Each also needs
# EMULATED_GPU_DIR.
use_emulator() {
  need_emulator || return
  export LD_LIBRARY_PATH=$EMULATOR${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PATH=$EMULATOR:$PATH
}

# link_once TARGET LINK: never replaces a link, which another process may be following.
link_once() {
  ln -s "$1" "$2" 2>/dev/null || [[ -L $2 ]]
}

# Prints the name of a new folder for EMULATED_GPU_DIR. Device memory is files in it, so it is on
# tmpfs unless that is small, as in most containers.
new_gpu_dir() {
  local free_mib
  free_mib=$(df --output=avail -BM /dev/shm 2>/dev/null | tr -dc 0-9) || true
  if [[ -w /dev/shm ]] && ((${free_mib:-0} >= 4096)); then
    mktemp -d /dev/shm/emulated-gpu.XXXXXX
  else
    mktemp -d -t emulated-gpu.XXXXXX
  fi
}

# shellcheck shell=bash
# Set-up that the scripts share. Source it, then call the need_* functions: each returns at once
# when its work is already done. Downloads go under $CACHE, and progress to stderr.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=$ROOT/.cache
mkdir -p "$CACHE"

# The release whose C API the nixl-sys crate in Cargo.toml was made for.
NIXL_VERSION=1.5.2

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    echo "There is no sudo here. Run this as root, then try again: $*" >&2
    return 1
  fi
}

# need_packages PKG...: installs those of the Debian packages that are missing.
need_packages() {
  local package missing=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so make sure yourself that these are installed: $*" >&2
    return 0
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  as_root apt-get -qq update >&2 || return
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
    install -y --no-install-recommends "${missing[@]}" >&2
}

# cargo_at_least VERSION
cargo_at_least() {
  local found
  found=$(cargo --version 2>/dev/null) || return
  printf '%s\n' "$1" "$(cut -d' ' -f2 <<<"$found")" | sort -C -V
}

# Puts a cargo on PATH that is as new as Cargo.toml asks. The user's own toolchains stay as they are.
need_rust() {
  local version
  version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' "$ROOT/Cargo.toml")
  cargo_at_least "$version" && return
  PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  cargo_at_least "$version" && return

  export RUSTUP_HOME=$CACHE/rustup RUSTUP_TOOLCHAIN=stable
  PATH=$CACHE/cargo/bin:$PATH
  [[ -d $RUSTUP_HOME/toolchains ]] && cargo_at_least "$version" && return
  echo "Installing Rust in $CACHE" >&2
  need_packages curl ca-certificates || return
  curl --proto '=https' -sSfL -o "$CACHE/rustup-init.sh" https://sh.rustup.rs || return
  CARGO_HOME=$CACHE/cargo RUSTUP_INIT_SKIP_PATH_CHECK=yes sh "$CACHE/rustup-init.sh" \
    -y -q --no-modify-path --profile minimal -c clippy -c rustfmt >&2 || return
  hash -r
  cargo_at_least "$version"
}

# hwlocality links everything that hwloc.pc lists, and libhwloc-dev does not bring in libudev-dev.
need_build_tools() {
  need_packages g++ pkg-config libclang-dev libhwloc-dev libudev-dev && need_rust
}

# Makes a virtual environment at $CACHE/venv.
need_python() {
  [[ -x $CACHE/venv/bin/pip && -x $CACHE/venv/bin/python ]] && return
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv ca-certificates || return
  python3 -m venv --clear "$CACHE/venv"
}

# Unpacks NVIDIA's NIXL wheel at $CACHE/nixl, where the binaries built in this repository find it.
need_nixl() {
  need_nixl_for "$(uname -m)" "$CACHE/nixl"
}

# need_nixl_for ARCH FOLDER
need_nixl_for() {
  local unpacked=$2/nixl_cu12-$NIXL_VERSION.dist-info
  [[ -d $unpacked ]] && return
  need_python || return
  (
    flock 9
    [[ -d $unpacked ]] && exit
    echo "Downloading NIXL $NIXL_VERSION" >&2
    scratch=$(mktemp -d "$CACHE/nixl.XXXXXX") || exit
    trap 'rm -rf "$scratch"' EXIT
    # Only the C libraries are used, so any Python's wheel will do: name one that exists.
    "$CACHE/venv/bin/pip" download -q --disable-pip-version-check --no-deps --only-binary :all: \
      --python-version 3.12 --platform "manylinux_2_28_$1" -d "$scratch" "nixl-cu12==$NIXL_VERSION" >&2 &&
      "$CACHE/venv/bin/python" -m zipfile -e "$scratch"/*.whl "$scratch/nixl" &&
      rm -rf "$scratch"/nixl/nixl_ep* "$2" &&
      mv "$scratch/nixl" "$2"
  ) 9>"$CACHE/nixl.lock"
}

# from_conda_forge FOLDER PACKAGE...: makes FOLDER anew, with those packages. It needs micromamba.
from_conda_forge() {
  rm -rf "$1"
  micromamba create -q -y --no-rc -r "$CACHE/micromamba" -p "$1" --override-channels -c conda-forge "${@:2}" >&2
}

# Puts what NIXL's LIBFABRIC plugin links in $CACHE/libfabric/lib: libfabric, the CUDA runtime, and
# NVIDIA's stub of the driver, which reports no GPU. It fails where micromamba cannot get them.
need_libfabric() {
  local prefix=$CACHE/libfabric
  [[ -e $prefix/lib/libcuda.so.1 ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "libfabric comes from conda-forge: install micromamba to run the tests that need it." >&2
    return 1
  fi
  (
    flock 9
    [[ -e $prefix/lib/libcuda.so.1 ]] && exit
    echo "Downloading libfabric" >&2
    from_conda_forge "$prefix" 'libfabric>=2' 'cuda-cudart=12' 'cuda-driver-dev=12' || exit
    stubs=("$prefix"/targets/*/lib/stubs/libcuda.so)
    [[ -e ${stubs[0]} ]] && ln -sr "${stubs[0]}" "$prefix/lib/libcuda.so.1"
  ) 9>"$prefix.lock"
}

# Puts promtool on PATH. It is only unpacked, since installing Debian's package would start a server.
need_promtool() {
  PATH=$PATH:$CACHE/promtool
  command -v promtool >/dev/null && return
  command -v apt-get >/dev/null || return
  echo "Downloading promtool" >&2
  as_root apt-get -qq update >&2 || return
  (
    scratch=$(mktemp -d) && cd "$scratch" || exit
    trap 'rm -rf "$scratch"' EXIT
    # It has had a package of its own since Debian 13.
    { apt-get -qq download promtool || apt-get -qq download prometheus; } 2>/dev/null &&
      dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool &&
      install -D usr/bin/promtool "$CACHE/promtool/promtool"
  )
}

# shellcheck shell=bash
# A toolchain whose programs need only glibc 2.28, for either architecture, and small systems to run
# them on. Source setup.sh first.

# use_manylinux ARCH: makes cargo build for that architecture, and sets RUST_TARGET, HWLOC and SYSROOT.
use_manylinux() {
  local tools=$CACHE/manylinux/tools-$1 gnu=$1-conda-linux-gnu
  RUST_TARGET=$1-unknown-linux-gnu HWLOC=$CACHE/manylinux/hwloc-$1 SYSROOT=$tools/$gnu/sysroot
  need_packages g++ make pkg-config libclang-dev bzip2 xz-utils || return
  need_cross_tools "$1" "$tools" || return
  PATH=$tools/bin:$PATH
  need_static_hwloc "$gnu" || return

  # nixl-sys compiles with whatever is called g++, and links libstdc++, whose newer symbols the policy lacks.
  mkdir -p "$tools/shims"
  printf '#!/bin/sh\nexec %s "$@"\n' "$gnu-g++" >"$tools/shims/g++"
  chmod +x "$tools/shims/g++"
  echo 'INPUT(-l:libstdc++.a)' >"$tools/shims/libstdc++.so"
  PATH=$tools/shims:$PATH

  local name=${RUST_TARGET//-/_}
  export "CC_$name=$gnu-gcc" "AR_$name=$gnu-ar" "CARGO_TARGET_${name^^}_LINKER=$gnu-gcc"
  export "BINDGEN_EXTRA_CLANG_ARGS_$name=--sysroot=$SYSROOT"
  export CARGO_BUILD_TARGET=$RUST_TARGET CARGO_TARGET_DIR=$CACHE/manylinux/target
  export "CARGO_TARGET_${name^^}_RUSTFLAGS=-Lnative=$tools/shims"
  export PKG_CONFIG_LIBDIR=$HWLOC/lib/pkgconfig PKG_CONFIG_ALLOW_CROSS=1
}

# need_cross_tools ARCH FOLDER
need_cross_tools() {
  local platform=linux-${1/x86_64/64} rust=1.94
  [[ -e $2/ready ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "The compilers come from conda-forge: install micromamba, and try again." >&2
    return 1
  fi
  echo "Downloading compilers for $1" >&2
  from_conda_forge "$2" "gxx_impl_$platform=14" "sysroot_$platform=2.28" "rust=$rust" \
    "rust-std-$1-unknown-linux-gnu=$rust" && touch "$2/ready" && return
  echo "micromamba could not get the compilers for $1 from conda-forge." >&2
  return 1
}

# need_static_hwloc GNU_TRIPLE: builds the distribution's source of hwloc in $HWLOC. With its own
# readers of XML and of Linux's devices, it needs no other library.
need_static_hwloc() (
  [[ -e $HWLOC/COPYING ]] && exit
  echo "Building hwloc for $1" >&2
  scratch=$(mktemp -d) && cd "$scratch" && mkdir -p lists/partial source || exit
  trap 'rm -rf "$scratch"' EXIT
  as_root apt-get -qq update >&2 || exit
  # Each line is "PACKAGE | VERSION | URL SUITE/COMPONENT ARCH Packages".
  apt-cache madison libhwloc-dev | awk 'END { sub("/", " ", $6); print "deb-src", $5, $6 }' >sources.list
  apt=(apt-get -qq -o "Dir::Etc::SourceList=$scratch/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update >&2 && "${apt[@]}" source --download-only hwloc >&2 || exit
  rm -f ./*.asc
  tar -xf hwloc_*.orig.tar.* -C source --strip-components 1 && cd source || exit
  {
    ./configure --host="$1" --prefix="$HWLOC" --enable-static --disable-shared --with-pic CFLAGS=-O2 \
      --disable-{cairo,cuda,gl,levelzero,libudev,libxml2,nvml,opencl,pci,plugins,readme,rsmi} &&
      make -j"$(nproc)" -C hwloc install && make -C include install &&
      install -D -t "$HWLOC/lib/pkgconfig" hwloc.pc
  } >log 2>&1 || { tail -n 30 log >&2 && exit 1; }
  cp COPYING "$HWLOC"
)

# need_debian_root FOLDER ARCH PACKAGE,...: unpacks those of Debian's packages, and what they need.
need_debian_root() {
  [[ -d $1 ]] && return
  need_packages debian-archive-keyring mmdebstrap || return
  rm -rf "$1.partial" && mkdir -p "$1.partial" &&
    mmdebstrap --quiet --variant=extract --architectures="$2" --include="$3" bookworm "$1.partial" &&
    mv "$1.partial" "$1"
}

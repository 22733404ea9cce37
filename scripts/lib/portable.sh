# shellcheck shell=bash
# Gathers what a binary needs on a machine where nothing is installed. Source setup.sh first.

# libraries_of FILE...: the paths of all shared libraries that these load.
libraries_of() {
  ldd "$@" | sed -n 's|^.* => \(/.*\) (0x[0-9a-f]*)$|\1|p' | sort -u
}

# copy_system_libraries DIR BINARY...: all but glibc, which only works with its own loader.
copy_system_libraries() {
  local dir=$1 library
  shift
  mkdir -p "$dir"
  while read -r library; do
    [[ ${library##*/} =~ ^(lib(c|m|dl|rt|pthread|resolv)\.so|ld-linux) ]] || cp -L "$library" "$dir/"
  done < <(libraries_of "$@")
}

# copy_nixl_for_tcp_and_cuda DIR: the part of the wheel that UCX needs without RDMA, laid out alike.
copy_nixl_for_tcp_and_cuda() {
  local wheel file roots
  wheel=$(realpath "$CACHE/nixl")
  roots=(
    "$wheel"/.nixl_cu12.mesonpy.libs/{libnixl_capi.so,plugins/libplugin_UCX.so}
    "$wheel"/nixl_cu12.libs/ucx/lib{ucm_cuda,uct_cuda,uct_cma}*.so*
  )
  while read -r file; do
    file=$(realpath -s "$file")
    [[ $file != "$wheel"/* ]] || install -D -m 755 "$file" "$1/${file#"$wheel"/}"
  done < <(printf '%s\n' "${roots[@]}" && libraries_of "${roots[@]}")
}

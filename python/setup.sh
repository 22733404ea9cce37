# shellcheck shell=bash
# Set-up for running the package from the checkout, with no install.

# shellcheck source=scripts/lib/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib/setup.sh"

# Builds the extension and the command, and puts them on PYTHONPATH and PATH.
need_extension() {
  local built=${CARGO_TARGET_DIR:-$ROOT/target}/release
  need_build_tools && need_nixl || return
  # Fewer packages would mean other features, and so a second build of the dependencies.
  (cd "$ROOT" && cargo build -q --release --locked --workspace) || return
  install "$built/libkvferry_python.so" "$ROOT/python/kvferry/_native.abi3.so" || return
  export PYTHONPATH=$ROOT/python PATH=$built:$PATH KVFERRY_NIXL_DIR=$CACHE/nixl
}

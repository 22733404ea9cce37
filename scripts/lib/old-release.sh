# shellcheck shell=bash
# The first release, which scripts/test-compat runs beside today's code. Source setup.sh first.

OLD_COMMIT=68df2fccaad3f4da3ddedfa12447296d3f8b2aa4

# Exports KVFERRY_OLD_RELEASE: a folder under $CACHE with that commit's files, and with its agent
# and test worker in target/release.
need_old_release() {
  export KVFERRY_OLD_RELEASE=$CACHE/compat/${OLD_COMMIT:0:7}
  mkdir -p "$CACHE/compat" || return
  (
    flock 9
    [[ -d $KVFERRY_OLD_RELEASE ]] || unpack_old_release || exit
    need_build_tools && cd "$KVFERRY_OLD_RELEASE" || exit
    # Nothing is timed, and one fixed profile means one build, whatever the caller's profile is.
    CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=1 \
      nice cargo build --release --locked --target-dir target \
      -p kvferry-agent -p kvferry-integration --bin kvferry --bin kvferry-test-worker
  ) 9>"$CACHE/compat/lock"
}

# The folder appears only once it is complete.
unpack_old_release() (
  need_packages git || exit
  if ! git -C "$ROOT" cat-file -e "$OLD_COMMIT^{commit}" 2>/dev/null; then
    if [[ $(git -C "$ROOT" rev-parse --is-shallow-repository 2>/dev/null) == true ]]; then
      remedy="this clone is shallow. Run 'git fetch --unshallow'"
    else
      remedy="$ROOT does not have it. Use a git clone with the whole history"
    fi
    echo "The old release is built from commit ${OLD_COMMIT:0:7}, but $remedy, and try again." >&2
    exit 1
  fi
  echo "Unpacking commit ${OLD_COMMIT:0:7} in $KVFERRY_OLD_RELEASE" >&2
  scratch=$(mktemp -d "$KVFERRY_OLD_RELEASE.XXXXXX") || exit
  trap 'rm -rf "$scratch"' EXIT
  git -C "$ROOT" archive --prefix=files/ "$OLD_COMMIT" | tar -x -C "$scratch" &&
    mv "$scratch/files" "$KVFERRY_OLD_RELEASE"
)

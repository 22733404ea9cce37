#!/usr/bin/env bash
# Runs what scripts/gpu-check has built.
#
#   run [FLAGS...]         every GPU test, then the benchmark
#   run tests [WORD]       only the GPU tests, or those with WORD in their name too
#   run bench [FLAGS...]   only the benchmark; FLAGS go to `kvferry bench`
#   run exec COMMAND...    any command, with the packed `kvferry` on its PATH
#
# Unless FLAGS say otherwise, the benchmark is the three workloads, device to device, over tcp.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

if [[ -f $here/payload.tar.gz ]]; then
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  tar -C "$unpacked" --no-same-owner -xzf "$here/payload.tar.gz"
  here=$unpacked
  export KVFERRY_NIXL_DIR=$here/nixl LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
export KVFERRY_BIN=$here/bin/kvferry KVFERRY_TEST_WORKER=$here/bin/kvferry-test-worker
PATH=$here/bin:$PATH

# Each test has a process and the GPU to itself, so that a CUDA error or a hang fails only its own.
run_tests() {
  local executable name passed=0 failed=()
  for executable in "$here"/tests/*; do
    for name in $("$executable" --list --ignored gpu --skip emulated | sed -n 's/: test$//p'); do
      [[ $name == *"${1-}"* ]] || continue
      if timeout --foreground -k 5 180 "$executable" --ignored --exact "$name" >"$here/log" 2>&1 &&
        grep -q '^test result: ok\. 1 passed' "$here/log"; then
        echo "ok      $name ($(sed -n '/^test result/s/.*finished in //p' "$here/log" | tail -n 1))"
        passed=$((passed + 1))
      else
        echo "FAILED  $name"
        tail -n 30 "$here/log" | sed '/^$/d; s/^/        /'
        failed+=("$name")
      fi
    done
  done
  echo "GPU tests: $passed passed, ${#failed[@]} failed${failed[*]:+: ${failed[*]}}"
  ((passed > 0 && ${#failed[@]} == 0))
}

run_bench() {
  local defaults=()
  [[ " $* " == *" --memory"* ]] || defaults+=(--memory device)
  KVFERRY_TRANSPORT=${KVFERRY_TRANSPORT:-tcp} kvferry bench "${defaults[@]}" "$@"
}

case ${1-} in
  tests) run_tests "${2-}" ;;
  bench) run_bench "${@:2}" ;;
  exec) "${@:2}" ;;
  -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" ;;
  *)
    status=0
    run_tests || status=1
    run_bench "$@" || status=1
    exit "$status"
    ;;
esac

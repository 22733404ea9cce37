# shellcheck shell=bash
# Finds out whether there is a GPU before anything has been built. Source setup.sh first.

# Succeeds if the CUDA driver shows this process a GPU, real or emulated.
has_gpu() {
  python3 -c 'import ctypes' 2>/dev/null || need_packages python3 || exit
  python3 - <<'END'
import ctypes, sys

count = ctypes.c_int(0)
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    sys.exit(1)
if driver.cuInit(0) == 0:
    driver.cuDeviceGetCount(ctypes.byref(count))
sys.exit(count.value == 0)
END
}

# shellcheck shell=bash
# Set-up that the scripts for inference engines share. Source it after setup.sh.

export PIP_ROOT_USER_ACTION=ignore

# need_cpu_torch HOME: makes HOME/env, with a CPU build of torch, which pip's default index lacks.
need_cpu_torch() {
  local home=$1
  [[ -x $home/env/bin/python ]] && return
  mkdir -p "$home/bin"
  PATH=$PATH:$home/bin
  if ! command -v micromamba >/dev/null; then
    need_packages curl ca-certificates || return
    curl --proto '=https' -sSfL -o "$home/bin/micromamba" \
      https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-64 || return
    chmod +x "$home/bin/micromamba"
  fi
  from_conda_forge "$home/env" python=3.11 pip 'pytorch=2.13.0=cpu_mkl*' 'torchvision=*=cpu*' libnuma
}

# engine_pip HOME ARGUMENT...: installs into HOME/env.
engine_pip() {
  "$1/env/bin/python" -m pip -q --disable-pip-version-check install --no-warn-conflicts "${@:2}" >&2
}

# need_requirements HOME DISTRIBUTION PATTERN: installs what a distribution that was installed with
# --no-deps requires, but for its extras and the names that match PATTERN.
need_requirements() {
  sed -n 's/^Requires-Dist: //p' "$1"/env/lib/python3.11/site-packages/"$2"-*.dist-info/METADATA |
    grep -viE "extra ==|^($3)" >"$1/requirements.txt" || return
  engine_pip "$1" -r "$1/requirements.txt"
}

# use_engine HOME: puts HOME/env first on PATH, and keeps an engine's libraries on loopback.
use_engine() {
  export PATH=$1/env/bin:$PATH HF_HOME=${HF_HOME:-$CACHE/huggingface}
  export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
}

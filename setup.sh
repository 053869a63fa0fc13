#!/usr/bin/env bash
# ./setup.sh [DEVICE=cpu|gpu|gpu-cuda12|tpu] [COMMAND...]
# Creates or updates .venv (or $VENV) with $PYTHON, else python3, then runs COMMAND inside it.
# TPU_COMPILER=1 also installs libtpu on a machine without a TPU.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=${VENV:-$root/.venv}
fail() { echo "error: $*" >&2; exit 2; }

if [[ ${1:-} == DEVICE=* ]]; then
  DEVICE=${1#DEVICE=}
  shift
elif [[ -z ${DEVICE:-} && -f $venv/.device ]]; then
  DEVICE=$(<"$venv/.device")
elif [[ -z ${DEVICE:-} ]]; then
  DEVICE=cpu
  if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
    DEVICE=gpu
    if [[ $driver =~ ^[0-9]+ ]] && ((BASH_REMATCH[0] < 580)); then DEVICE=gpu-cuda12; fi # Too old for CUDA 13.
  fi
  if compgen -G '/dev/accel[0-9]*' >/dev/null || grep -qsx 0x1ae0 /sys/bus/pci/drivers/vfio-pci/*/vendor; then
    DEVICE=tpu
  fi
fi
[[ $DEVICE =~ ^(cpu|gpu|gpu-cuda12|tpu)$ ]] || fail "DEVICE=$DEVICE should be cpu, gpu, gpu-cuda12 or tpu."

if [[ -n ${PYTHON:-} || ! -x $venv/bin/python ]]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "$python is not Python 3.11 or newer. Set PYTHON to one."
  if [[ $("$venv/bin/python" -V 2>/dev/null) != "$("$python" -V)" ]]; then
    [[ ! -e $venv || -f $venv/pyvenv.cfg ]] || fail "$venv is not a virtual environment. Move it, or set VENV."
    "$python" -m venv --clear "$venv"
  fi
fi

install() { "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" -r "$root/requirements.txt" -e "$root[$1]" >&2; }
stamp="$DEVICE $root $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"
if [[ $(cat "$venv/.stamp" 2>/dev/null) != "$stamp" ]]; then
  echo "Installing maxloom for $DEVICE into $venv" >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv >&2
  if [[ $DEVICE == cpu ]]; then install dev; else install "dev,$DEVICE"; fi
  if [[ $DEVICE == cpu && -z ${TPU_COMPILER:-} ]]; then
    echo "note: libtpu, the TPU compiler, is not installed. Only compile_topology needs it: TPU_COMPILER=1 ./setup.sh" >&2
  fi
  echo "$DEVICE" >"$venv/.device"
  echo "$stamp" >"$venv/.stamp"
fi

# Without a TPU, its compiler only serves compile_topology, so nobody waits for it until it is asked for.
if [[ -n ${TPU_COMPILER:-} ]] && ! compgen -G "$venv/lib/python*/site-packages/libtpu" >/dev/null; then
  install dev,tpu 2>"$venv/libtpu.log" ||
    echo "note: libtpu could not be installed, so TPU jobs can be lowered but not compiled. See $venv/libtpu.log." >&2
fi

export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
if (($#)); then exec "$@"; fi

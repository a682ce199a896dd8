#!/usr/bin/env bash
# Our scripts, Stable-Baselines3 and SBX on the same work, in turn, on pinned cores.
# Nothing else may run meanwhile. Options: bash benchmark/speed.sh --help
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-python}
peers=${PEERS_VENV:-$here/../.venv-peers}

# The peers get a venv of their own, with the same torch and simulators as ours.
if [[ " $* " != *" --help "* ]] && ! "$peers/bin/python" -c "import sb3_contrib, sbx, cv2, Box2D" 2>/dev/null; then
  "$python" -m venv "$peers"
  read -ra same < <("$python" -c 'import torch; from importlib.metadata import version
print(*(name + "==" + version(name).split("+")[0] for name in ("torch", "gymnasium", "ale-py", "mujoco", "box2d")),
      "jax[cuda" + torch.version.cuda.split(".")[0] + "]" if torch.cuda.is_available() else "jax")')
  "$peers/bin/pip" install --quiet "${same[@]}" "gymnasium[mujoco,box2d]" opencv-python-headless \
    stable-baselines3 sb3-contrib sbx-rl
fi

PYTHONPATH="$here/..${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -m benchmark.speed.compare --peer-python "$peers/bin/python" "$@"

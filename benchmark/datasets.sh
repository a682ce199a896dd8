#!/usr/bin/env bash
# Writes the datasets of benchmark/offline.sh into ./data, in about ten minutes. It needs the offline extra.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

record() {
  local name=$1
  shift
  [ -d "data/$name" ] || "${PYTHON:-python}" -m cleanrl record "$@" --out "data/$name"
}

# All that SAC tried on its way to a middling gait, as in D4RL's medium-replay sets.
replay() {
  [ -d "data/$1" ] || "${PYTHON:-python}" -m cleanrl.sac_continuous_action --spec tuned --env-id "$2" \
    --total-timesteps "$3" --buffer-size "$3" --seed 1 --run-dir "data/runs/$2"
  record "$1" replay "data/runs/$2"
}

record lander-rule-v0 rule benchmark.rules:lander --env-id LunarLander-v3 --episodes 800
record mountain-car-v0 rule benchmark.rules:mountain_car --env-id MountainCarContinuous-v0 --episodes 20 --noise 0.3
replay halfcheetah-replay-v0 HalfCheetah-v5 200000
replay walker2d-replay-v0 Walker2d-v5 400000

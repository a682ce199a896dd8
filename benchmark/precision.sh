#!/usr/bin/env bash
# Whether bf16 scores as fp32 does: SAC, CrossQ and PPO on pixels × both × 4 seeds. The options are in common.sh.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

# Eager, so that a processor with only AVX2 can round as bf16 does at the speed of fp32.
sweep --specs "$here/specs/precision" --compile off \
  --grid "sac_continuous_action crossq_continuous_action" Reacher-v5 \
  --grid ppo_atari ALE/RoadRunner-v5 \
  --variant "fp32=--precision fp32" --variant "bf16=--precision bf16" \
  "$@"

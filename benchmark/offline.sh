#!/usr/bin/env bash
# Learning from the datasets that benchmark/datasets.sh writes, 4 seeds each. The options are in common.sh.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

sweep --device cpu \
  --grid "bc" "LunarLander-v3 MountainCarContinuous-v0" \
  --grid "bc iql td3_bc_continuous_action" "HalfCheetah-v5 Walker2d-v5" \
  --grid "rlpd_continuous_action" "MountainCarContinuous-v0" \
  "$@"

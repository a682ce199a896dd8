#!/usr/bin/env bash
# Tables, QR-DQN, TRPO, a long memory and games, 4 seeds each. It needs the games extra. The options are in common.sh.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

sweep --device cpu \
  --grid "q_learning" "FrozenLake-v1 Taxi-v4" \
  --grid "qrdqn" "CartPole-v1 Acrobot-v1 LunarLander-v3" \
  --grid "trpo_continuous_action" "HalfCheetah-v5 Hopper-v5" \
  --grid "ppo_trxl ppo_lstm" "benchmark.cue:Cue-v0" \
  --grid "alphazero" "openspiel/tic_tac_toe openspiel/connect_four" \
  "$@"

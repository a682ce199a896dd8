"""Population based bandits (Parker-Holder et al. 2020, https://arxiv.org/abs/2002.02518).

Members train side by side in rounds. After each, the worst quarter copy members of the best quarter, and go on with
values from a Gaussian process that predicts the next round's gain. A copy takes the weights, the optimisers and the
replay, and keeps its own seed. Atari games start anew in each round, since the emulator cannot save them.
"""

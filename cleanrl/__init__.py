"""onefile-rl: one readable script per deep reinforcement learning algorithm."""

from cleanrl import _moved  # noqa: F401  (importing it makes the module paths of earlier releases work)

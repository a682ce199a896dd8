"""A run: its folder, logs, checkpoints and evaluations."""

from cleanrl._moved import moved_names

__getattr__ = moved_names(__name__)

"""Stepping a batch of envs, and one file or folder for each family of simulators."""

from cleanrl._moved import moved_names

__getattr__ = moved_names(__name__)

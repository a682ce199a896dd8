"""Raw storage for transitions and their priorities."""

from cleanrl._moved import moved_names

__getattr__ = moved_names(__name__)

"""Flags, specs and Atari protocols, and the settings that a stored run holds. Nothing here imports torch."""

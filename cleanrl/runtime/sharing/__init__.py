"""Weights & Biases and the Hugging Face Hub."""

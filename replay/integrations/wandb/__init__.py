"""Weights & Biases: what a run logs, and the workspace that shows it."""

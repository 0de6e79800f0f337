"""Rewards and environments that come with the trainer."""

"""The accelerate training loop, its configuration and its samplers."""

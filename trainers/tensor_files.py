from trainers.checkpoint import gathered, placed_like, read_tensors, write_tensors  # noqa: F401

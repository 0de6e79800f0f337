"""Side-by-side measurements. Each module has `run(device) -> list[Row]`."""

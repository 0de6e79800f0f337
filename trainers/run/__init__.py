"""The run as its user meets it: the output folder, signals, the console and tracking."""

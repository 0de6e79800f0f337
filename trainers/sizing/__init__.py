"""What a run costs: its memory, estimated before it starts, and its speed, measured as it goes."""

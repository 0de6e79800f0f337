"""What the mismatch does to the gradient, and which settings follow from that."""

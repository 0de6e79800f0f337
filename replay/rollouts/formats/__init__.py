"""The wire formats. Each reader turns one engine's response into `Draft`s; `replay.rollouts.decoder` does the rest."""

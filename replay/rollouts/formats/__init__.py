"""The wire formats. Each reader turns one engine's response into `Sample`s; `replay.rollouts.decoder` does the rest."""

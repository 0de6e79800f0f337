"""Where a step's rollouts come from: a recording, or prompts, a sampler and rewards."""

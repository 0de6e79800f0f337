"""Episodes of several turns: chat rendering, tools, environments, and an endpoint that records any agent."""

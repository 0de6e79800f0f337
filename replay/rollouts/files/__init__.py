"""Rollouts on disk: engines' responses as people save them, and this package's own saved form."""

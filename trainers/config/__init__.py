"""The typed configuration of a run: `schema` declares it, `load` reads it, `reference` describes it."""

from replay.precision import without_autocast as without_autocast

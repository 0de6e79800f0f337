from trainers.tasks.maths import correct  # noqa: F401

from trainers.tasks.calculator import environment  # noqa: F401

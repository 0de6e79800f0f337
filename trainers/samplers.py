from replay.samplers import *  # noqa: F403
from replay.samplers import __all__  # noqa: F401

"""The one error type and the one warning type that users need to catch or filter."""

import warnings


class ReplayError(ValueError):
    """Something about the data, the model or the settings prevents a faithful replay."""


class ReplayWarning(UserWarning):
    """A fallback was taken. A metric says how often."""


_already_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Warn the first time this process meets `message`.

    Python's own once-per-location rule resets whenever a library touches the warning filters, which happens on
    every training step.
    """
    if message not in _already_warned:
        _already_warned.add(message)
        warnings.warn(message, ReplayWarning, stacklevel=3)

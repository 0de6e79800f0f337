"""Notice when metrics leave their healthy ranges."""

from collections.abc import Mapping
from dataclasses import dataclass

from replay.diagnostics.report.layout import as_text, healthy_range, is_healthy

# A metric that hovers at a bound would otherwise send a message every other step.
QUIET_STEPS = 20
_LISTED = 12
_LONGEST_TITLE = 64


@dataclass(frozen=True)
class Alert:
    title: str
    text: str


class Watch:
    """Gives at most one alert a step. A metric can raise another after `QUIET_STEPS` inside its range."""

    def __init__(self) -> None:
        self._last_unhealthy: dict[str, int] = {}
        self._unhealthy_now: set[str] = set()

    def check(self, metrics: Mapping[str, float], step: int) -> Alert | None:
        unhealthy = [key for key, value in metrics.items() if not is_healthy(key, value)]
        news = [key for key in unhealthy if self._is_news(key, step)]
        self._last_unhealthy.update(dict.fromkeys(unhealthy, step))
        self._unhealthy_now = self._unhealthy_now - set(metrics) | set(unhealthy)
        if not news:
            return None
        others = f" and {len(news) - 1} more" if len(news) > 1 else ""
        lines = [_describe(key, metrics[key]) for key in news[:_LISTED]]
        return Alert(f"Unhealthy: {news[0]}{others}"[:_LONGEST_TITLE], "\n".join([f"At step {step}:", *lines]))

    def _is_news(self, key: str, step: int) -> bool:
        if key not in self._last_unhealthy:
            return True
        return key not in self._unhealthy_now and step - self._last_unhealthy[key] > QUIET_STEPS


def _describe(key: str, value: float) -> str:
    healthy = healthy_range(key)
    return f"{key} is {as_text(key, value)}" + (f" (healthy: {healthy})" if healthy else "")

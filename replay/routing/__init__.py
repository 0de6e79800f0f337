"""Find a model's routers, force their choice of experts, and record it."""

from replay.routing.contexts import force_routes, record_routes
from replay.routing.discovery import Routers, find_routers
from replay.routing.families import UnsupportedRouter, register_router
from replay.routing.run import RoutingRun

__all__ = [
    "Routers",
    "RoutingRun",
    "UnsupportedRouter",
    "find_routers",
    "force_routes",
    "record_routes",
    "register_router",
]

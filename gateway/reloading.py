"""The settings of a gateway that can be reloaded. A mistake stops a start, but not a gateway that is serving."""

import logging

from gateway.settings import GatewaySettings
from swarm_core.errors import SwarmgateError
from swarm_core.net.invite import read_invite
from swarm_core.settings import read_settings

log = logging.getLogger(__name__)

# gunicorn's master reads first, and its workers inherit both.
_last_good: GatewaySettings | None = None
_last_problem: str | None = None


def latest_settings() -> GatewaySettings:
    global _last_good, _last_problem
    try:
        settings = read_settings(GatewaySettings)
        _last_good, _last_problem = settings.model_copy(update={"join": read_invite(settings.join).encode()}), None
    except SwarmgateError as error:
        if _last_good is None:
            raise
        if str(error) != _last_problem:
            log.error("The earlier settings stay. %s", error)
        _last_problem = str(error)
    return _last_good

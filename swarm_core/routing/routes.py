"""Choose the servers that a session goes through."""

from collections.abc import Collection

from swarm_core.protocol.messages import Hop, Route
from swarm_core.routing.directory import Servers


def choose_route(block_count: int, servers: Servers, avoid: Collection[str] = (), tokens: int = 0) -> Route | None:
    """The fewest hops among servers whose cache can hold `tokens`, using those in `avoid` only to fill gaps.

    Equal inputs give equal routes, so that requests which run together also batch together.
    """
    route: list[Hop] = []
    while (reached := route[-1].end if route else 0) < block_count:
        holders = [peer for peer, record in servers.items() if reached in record.span and record.cache_tokens >= tokens]
        if not holders:
            return None
        peer = max(holders, key=lambda peer: (peer not in avoid, servers[peer].end, peer))
        route.append(Hop(peer, reached, min(servers[peer].end, block_count)))
    return tuple(route)


def longest_sequence(block_count: int, servers: Servers) -> int:
    """The most tokens that some route's caches can hold."""
    return min(
        max((record.cache_tokens for record in servers.values() if block in record.span), default=0)
        for block in range(block_count)
    )

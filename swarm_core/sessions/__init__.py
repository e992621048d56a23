"""One sequence on one route, and the gateway's end of the ring."""

"""HTTP in, text out: an OpenAI-compatible front for a swarm."""

__all__: list[str] = []

"""A block server: it holds a span of a model's layers, and serves the ring."""

__all__: list[str] = []

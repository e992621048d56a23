"""The swarm as a transformers model."""

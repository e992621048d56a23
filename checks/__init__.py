"""Slow checks of what is shipped, each run by a make target. docs/platforms.md lists them."""

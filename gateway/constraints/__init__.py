"""Limits on which tokens a reply may have."""

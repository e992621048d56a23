"""Layers over a paged KV cache: generic and fused, behind one interface."""

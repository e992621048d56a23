"""Matrices laid out as each kind of device multiplies by them."""

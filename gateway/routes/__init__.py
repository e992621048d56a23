"""One file for each dialect, and what they share. A dialect only translates."""

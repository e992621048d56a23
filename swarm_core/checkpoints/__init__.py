"""Reading checkpoints: where their files are, and which tensors lie where in them."""

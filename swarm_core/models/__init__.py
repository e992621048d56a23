"""Reading a checkpoint by layer, and cutting a transformers model into ends and spans."""

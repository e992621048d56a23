"""Weight formats. Each turns the bytes of a stored tensor into floats or into one neutral quantized matrix."""

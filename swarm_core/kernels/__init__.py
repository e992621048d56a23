"""CPU kernels, compiled for this processor on first use. All arithmetic is float32."""

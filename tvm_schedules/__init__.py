"""Low-bit TensorIR kernels, their weight layout, and the Relax layers that use them."""

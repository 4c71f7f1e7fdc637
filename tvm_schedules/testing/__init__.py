"""NumPy references and test cases for the kernels."""

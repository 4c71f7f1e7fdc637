"""CUDA kernels. The linear kernels use tensor cores and require sm_80 or later."""

"""``bench`` and ``tune``, which time whole models and single kernels on the built-in runtime."""

from omniquant.utils.toolchain import prepare_tvm_import

prepare_tvm_import()

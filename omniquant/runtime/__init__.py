"""The built-in runtime: one decoder on TVM, with the layers and kernels that the plugin uses."""

from omniquant.utils.toolchain import prepare_tvm_import

prepare_tvm_import()

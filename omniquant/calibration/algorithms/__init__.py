"""The quantization algorithms, one per module.

- ``lwc``: learnable weight clipping, from the OmniQuant paper.
- ``let``: learnable equivalent transformation, from the OmniQuant paper.
- ``gptq``: GPTQ error compensation, and the correction of the residual stream.
- ``weight_tuning``: gradient descent on the integer weights and the scales of one block.
- ``distillation``: gradient descent on the scales of all blocks.
- ``embedding``: quantization of the embedding and the LM head.
- ``observers``: the activation statistics that these algorithms need.
"""

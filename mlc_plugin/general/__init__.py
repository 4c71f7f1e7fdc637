"""The general route: MLC-LLM's own model class and weight mapping, with quantized layers."""

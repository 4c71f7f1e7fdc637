"""The model card, and ``omniquant push``, which uploads a model to the Hugging Face Hub."""

"""The HTML report on quality, size and speed, and the model cards."""

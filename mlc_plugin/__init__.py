"""Adds the ``omniquant_*`` schemes to MLC-LLM. Keep this file empty: Python loads it at startup."""

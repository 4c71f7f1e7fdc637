"""Selects the format of each matrix for ``-q mixed``. Start at ``selection.py``."""

"""Table 3 of the paper, measured on this host: `python -m scripts.table3`."""

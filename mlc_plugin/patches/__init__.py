"""One module for each MLC-LLM module that the import hook extends."""

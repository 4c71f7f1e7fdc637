"""``plan``, ``deploy`` and ``doctor``. They use MLC-LLM and TVM in subprocesses only."""

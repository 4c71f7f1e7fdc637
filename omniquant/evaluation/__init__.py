"""Model evaluation: perplexity, KL divergence, harness tasks, judged comparison and the report.

Every metric is computed from the logits of a ``Backend``, so all backends share the scoring code.
"""

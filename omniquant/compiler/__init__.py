"""Relax layers, weight conversion and deployment checks, shared by the runtime and the plugin."""

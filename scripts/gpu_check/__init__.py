"""The GPU check: ``pack`` builds a self-contained bundle on any host, to be run on a GPU host."""

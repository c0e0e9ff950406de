"""The Ray Data graph, and the actors in it."""

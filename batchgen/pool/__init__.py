"""Holds engines on Ray, for as long as any run needs them."""

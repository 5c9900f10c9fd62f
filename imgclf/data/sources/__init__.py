"""Readers that convert each dataset layout to a `Catalog`."""

"""Ignite engines, and the hypergradient."""

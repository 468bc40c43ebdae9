"""What the bundle's configs call to check settings, gather data, and finish a run."""

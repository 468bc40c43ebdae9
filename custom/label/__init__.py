"""MONAI Label: what its stock app runs of an exported bundle, and its server."""

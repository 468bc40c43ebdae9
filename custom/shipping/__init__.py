"""Bundle folders that work away from this package: a blank one, and a trained model's."""

"""Ignite handlers. Those of a trainer run at the end of each epoch, in the order that the config lists them."""

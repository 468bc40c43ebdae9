"""Slice encoders, the scan classifier and its file format."""

from custom.networks.classifier import ScanClassifier
from custom.networks.encoder import SliceEncoder

__all__ = ["ScanClassifier", "SliceEncoder"]

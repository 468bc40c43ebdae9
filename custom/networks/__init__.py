"""Slice encoders, the scan classifier and its file format."""

from custom.networks.classifier import ScanClassifier
from custom.networks.encoder import SliceEncoder
from custom.networks.trained import TrainedClassifier

__all__ = ["ScanClassifier", "SliceEncoder", "TrainedClassifier"]

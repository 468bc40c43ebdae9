"""Find scans, read them, label and split them, and turn them into batches."""

"""What the connectors for inference engines share. Nothing here imports an engine."""

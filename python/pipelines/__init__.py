"""The named pipelines, and the hand-off to IREE."""

"""The coordinator. It never imports torch."""

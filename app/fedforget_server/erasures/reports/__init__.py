"""A signed report as a page that a compliance officer can read."""

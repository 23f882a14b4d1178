"""The rows of requests and jobs."""

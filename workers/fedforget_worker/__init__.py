"""Workers: they take a job, call a method and the audit, and publish the result."""

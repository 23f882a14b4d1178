"""Running a request. The job row is the truth; Celery only wakes a worker."""

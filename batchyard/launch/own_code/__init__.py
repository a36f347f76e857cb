"""Find the user's own code that a run will execute, copy it with the job, and run it as it was submitted.

Code counts in a run's id. If a file is edited while the job waits, the job runs the copy. Some files are read "in
place": by a path that cannot be redirected to a copy. An edit to one of those fails the run.
"""

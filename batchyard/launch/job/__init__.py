"""What runs inside a job: a supervisor on its first node, and a worker for each rank."""

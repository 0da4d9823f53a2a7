"""Running a loaded model on its replicas, and finding out whether its rows are independent."""

"""What runs inside a job. It writes the record, and never reads one."""

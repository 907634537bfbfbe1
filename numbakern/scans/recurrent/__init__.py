"""The recurrence on a matrix state that five ops share, and the kernel that runs it one token at a time."""

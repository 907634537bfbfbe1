"""The backward pass of the recurrence on a matrix state, which five ops share."""

"""Linear attention and its kin: five ops that are one recurrence on a matrix state. `problem` states it."""

"""Stream compaction: reading and writing the elements that a mask selects."""

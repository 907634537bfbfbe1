"""Snapshots of what each kernel is, to show what a change left alone. docs/snapshot.md is the manual."""

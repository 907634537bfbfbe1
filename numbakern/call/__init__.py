"""What every op shares: planning, staging, `out=`, streams, and the strided copy."""

"""Side-by-side measurements. Run them from the repository root, as docs/benchmarks.md shows."""

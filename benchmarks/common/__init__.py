"""What the benchmarks share: clocks, inputs and models with random weights."""

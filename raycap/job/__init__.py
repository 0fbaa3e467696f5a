"""From a job file to its results: schema, graph, fingerprints, plan and execution."""

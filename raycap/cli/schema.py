"""`raycap schema`."""


def schema() -> None:
    """Print the JSON Schema of a job file, for editors."""
    from raycap.job.spec.json_schema import schema_text

    print(schema_text(), end="")

"""Every deliberate break of a release's surface. CHANGELOG.md must give each its upgrade step."""

MOVED_MODULES = dict.fromkeys(
    [f"raycap.steps.{name}" for name in ("base", "combiner", "context", "mapping", "training")],
    "raycap.steps.core",
)
REMOVED_NAMES = {"raycap.steps.mapping:map_rows"}
REMOVED_METHODS = {"raycap.steps.core:Step": {"feed", "shares"}}
"""A class's subclasses lose them too."""
CHANGED_DEFAULTS = {"accumulation", "activation_checkpointing"}
"""Settings of the `train` block. No fingerprint holds them."""


def todays(path):
    module, name = path.split(":")
    return f"{MOVED_MODULES.get(module, module)}:{name}"

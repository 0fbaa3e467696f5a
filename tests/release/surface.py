"""Describes raycap's public surface as plain values: the Python API, the commands and the steps' settings."""

import inspect
from importlib import import_module

import typer.main
from pydantic import BaseModel

from raycap.cli.main import app


def named(path):
    module, name = path.split(":")
    return getattr(import_module(module), name)


def described(path):
    """A function's arguments, or a class's bases, fields and own methods. Anything else only has to exist."""
    value = named(path)
    if inspect.isclass(value):
        members = {
            name: _arguments(getattr(value, name))
            for kind in value.__mro__
            if kind.__module__.startswith("raycap")
            for name in vars(kind)
            if inspect.isfunction(getattr(value, name, None)) and not name.startswith(("_", "model_"))
        }
        fields = list(value.model_fields) if issubclass(value, BaseModel) else []
        if not fields and "__init__" in vars(value):
            members["__init__"] = _arguments(value.__init__)
        bases = [kind.__name__ for kind in value.__mro__[1:] if issubclass(kind, Exception)]
        return {"bases": bases, "fields": fields, "methods": members}
    return {"arguments": _arguments(value)} if callable(value) else {}


def _arguments(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def commands():
    return {
        name: [
            {
                "names": [*each.opts, *each.secondary_opts],
                "kind": each.param_type_name,
                "required": each.required,
                "many": each.multiple or each.nargs == -1,
                "default": str(each.default),
            }
            for each in command.params
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }

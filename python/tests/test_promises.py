"""The public API only grows. promises.txt has a line for each thing that a program may rely on."""

import dataclasses
import inspect
import pathlib

import penstock
from penstock._end import Options


def describe(name, thing):
    yield name
    if inspect.isclass(thing):
        yield from (f"{name} is {base.__name__}" for base in thing.__mro__[1:] if issubclass(base, Exception))
        if dataclasses.is_dataclass(thing):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
        for member, value in vars(thing).items():
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        for position, p in enumerate(inspect.signature(thing).parameters.values()):
            if p.name != "self" and p.kind is not p.VAR_KEYWORD:
                default = "" if p.default is p.empty else f"={p.default!r}"
                yield f"{name}({p.name}{default})" + ("" if p.kind is p.KEYWORD_ONLY else f" at {position}")


def features():
    found = {line for name in penstock.__all__ for line in describe(name, getattr(penstock, name))}
    return found | {f"option {name}" for name in Options.__annotations__}


def test_the_api_is_what_was_promised():
    promised = set(pathlib.Path(__file__).with_name("promises.txt").read_text().splitlines())
    assert not promised - features(), "these are promised, but have changed or gone"
    assert not features() - promised, "these are new: to promise them for ever, add them to promises.txt"

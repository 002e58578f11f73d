"""Write api.md from the docstrings of the public names: `make api`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optax

PAGE = Path(__file__).with_name("api.md")
MODULES = ["", ".kernels", ".measures", ".losses", ".storage", ".sklearn", ".plot", ".torch"]
HEADING = """# API reference

Everything on this page is public, and later releases keep it working. Other modules and names
are internal. Classes shown without arguments are results: read their attributes, but do not
construct them.

<!-- Written by `make api` from the docstrings. -->
"""
ALIASES = "Also here, as in `ukpjax`"
FUNCTIONS = "Functions `(x, y=None, **parameters)` that give the Gram matrix of the class so named"


class Verbatim(str):
    __repr__ = str.__str__


def signature(name: str, function: Any) -> str:
    def shown(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if isinstance(default, optax.GradientTransformation):
            default = Verbatim("optax.adam(0.03)")
        elif callable(default) and default is not parameter.empty:
            default = Verbatim(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([shown(p) for p in parameters if p.name != 'self'])}"


def prose(owner: Any) -> str:
    """A docstring as Markdown: its sections of `name: meaning` become lists."""

    def section(match: re.Match[str]) -> str:
        items = [" ".join(item.split()) for item in re.split(r"\n {4}(?! )", match[2])[1:]]
        if match[1] == "Returns":
            return f"Returns: {' '.join(items)}"
        entries = (re.sub(r"^([\w, *]+): ", r"- `\1`: ", item) for item in items)
        heading = [] if match[1] == "Args" else [f"{match[1]}:\n"]
        return "\n".join([*heading, *entries])

    sections = r"(?m)^(Args|Attributes|Returns|Raises|Warns):((?:\n {4}.*)+)"
    return re.sub(sections, section, inspect.cleandoc(owner.__doc__))


def entries(name: str, member: Any) -> Iterator[str]:
    if not inspect.isclass(member):
        yield f"### {name}\n\n`{signature(name, member)}`\n\n{prose(member)}\n"
        return
    built = "kernels" in member.__module__ or "sklearn" in member.__module__
    call = f"`{signature(name, member.__init__)}`\n\n" if built and name != "Kernel" else ""
    yield f"### {name}\n\n{call}{prose(member)}\n"
    for key, value in vars(member).items():
        function = value.fget if isinstance(value, property) else getattr(member, key, None)
        public = not key.startswith(("_", "set_")) or key == "__call__"
        if public and inspect.isfunction(function) and function.__doc__:
            label = f"{name}.{key}"
            label = label if isinstance(value, property) else signature(label, function)
            yield f"**`{label}`**\n\n{prose(function)}\n"


def page() -> str:
    parts, seen = [HEADING], []
    for suffix in MODULES:
        module = importlib.import_module(f"ukpjax{suffix}")
        parts.append(f"## {module.__name__}\n\n{prose(module)}\n")
        brief: dict[str, list[str]] = {}
        full: list[str] = []
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            member = getattr(module, name)
            if member in seen:
                brief.setdefault(ALIASES, []).append(f"`{name}`")
            elif member.__doc__.startswith("The Gram matrix of `"):
                brief.setdefault(FUNCTIONS, []).append(f"`{name}`")
            elif not inspect.ismodule(member):
                full.extend(entries(name, member))
                seen.append(member)
        parts += [f"{words}: {', '.join(names)}.\n" for words, names in brief.items()] + full
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

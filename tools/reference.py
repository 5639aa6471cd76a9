"""Writes the manual's reference from the source's docstrings, types and defaults.

    python -m tools.reference

A page marks each generated stretch with `<!-- reference: KIND ARGUMENTS -->` and `<!-- end -->`. `KINDS` has the
function that writes each kind. The rest of a page is written by hand.
"""

import functools
import importlib
import itertools
import json
import pkgutil
import re
import textwrap
from pathlib import Path

import attrs
import griffe
import msgspec.inspect as types

from omnirun.config.defaults import defaults_of
from omnirun.config.parts import OPTIONS
from omnirun.config.presets import options
from omnirun.request.request import Request
from omnirun.request.validation import MAX_ENTRIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / name for name in ("python.md", "requests.md", "configuration.md")]
STRETCH = re.compile(r"(<!-- reference: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
FIELD_LINE = re.compile(r"^([a-z_]+(?:, [a-z_]+)*): ", re.MULTILINE)  # some class docstrings list their fields so
# The modules whose every member needs a description. Of the others' classes, only the described members are listed.
FULLY_DESCRIBED = "omnirun", "omnirun.quality", "omnirun.testing"
# These classes' fields are listed on another page.
LISTED_ELSEWHERE = {"Request": "requests.md", "Result": "requests.md#results", "ModelConfig": "configuration.md#model"}
MADE_BY_OMNIRUN = "Engine", "LiveRequest", "Forward"  # so their constructors are not public
INT32_END = 2**31  # nearly every integer has this bound, which would only be noise


class UndescribedError(Exception):
    """Something that the reference lists has no docstring."""


@functools.cache
def package():
    return griffe.load("omnirun", search_paths=[ROOT / "src"])


def source_of(path):
    """griffe's account of the object that has this dotted name, wherever it is defined."""
    found = package().modules_collection[path]
    return found.final_target if found.is_alias else found


def fields_of(cls):
    return source_of(f"{cls.__module__}.{cls.__name__}").members


def paragraphs(source):
    """A docstring as Markdown, with a link for each page that it names."""
    if not source.docstring:
        raise UndescribedError(f"{source.path} needs a docstring")
    text = re.sub(r"docs/([\w-]+\.md(?:#[\w-]+)?)", r"[\1](\1)", source.docstring.value)
    text = re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", text)  # outside code, it could begin an HTML tag
    return [FIELD_LINE.sub(r"- `\1`: ", part) if FIELD_LINE.match(part) else part for part in text.split("\n\n")]


def one_line(text):
    return " ".join(text.split())


def table(header, rows):
    lines = [" | ".join(cells) for cells in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def link(name, page=""):
    return f"[{name}]({page}#{name.lower()})"


def bounds_in_words(number):
    bounds = {"above": number.gt, "from": number.ge, "below": number.lt, "to": number.le}
    return "".join(
        f" {relation} {bound:,}" if isinstance(bound, int) else f" {relation} {bound:g}"
        for relation, bound in bounds.items()
        if bound is not None and not (isinstance(bound, int) and abs(bound) >= INT32_END)
    )


def in_words(info, ending=""):
    """A type with its bounds, in the plural if `ending` is "s". It is empty if only the docstring can tell the type."""
    match info:
        case types.UnionType():
            return " or ".join(filter(None, (in_words(member, ending) for member in info.types)))
        case types.LiteralType():
            return quoted(info.values)
        case types.IntType():
            return f"integer{ending}{bounds_in_words(info)}"
        case types.FloatType():
            return f"number{ending}{bounds_in_words(info)}"
        case types.BoolType():
            return f"boolean{ending}"
        case types.StrType():
            return f"string{ending}" + (f" of up to {info.max_length:,} characters" if info.max_length else "")
        case types.ListType():
            most = f"up to {info.max_length:,} " if info.max_length else ""
            return f"list{ending} of {most}{in_words(info.item_type, 's')}"
        case types.DictType():
            values = in_words(info.value_type, "s")
            return f"mapping{ending}" + (f" ({in_words(info.key_type, 's')}: {values})" if values else "")
    return ""


def request_fields(first, last):
    """A table of the fields from `first` to `last`. A docstring's further paragraphs follow it, under a heading."""
    fields = attrs.fields_dict(Request)
    names = list(fields)
    rows = []
    sections = []
    for name in names[names.index(first) : names.index(last) + 1]:
        summary, *details = paragraphs(fields_of(Request)[name])
        if details:
            summary += f" [More](#{name})."
            sections += [f"### {name}", *details]
        annotation = str if name == "text_file" else fields[name].type  # msgspec cannot inspect a PathLike
        kind = in_words(types.type_info(annotation))
        if name in MAX_ENTRIES:
            kind = f"{kind or 'list'}; up to {MAX_ENTRIES[name]:,} entries"
        rows.append([f"`{name}`", kind, one_line(summary)])
    return "\n\n".join([table(["field", "type", "meaning"], rows), *sections])


def key_table(cls, prefix):
    defaults = defaults_of(cls)
    rows = []
    for field in attrs.fields(cls):
        default = ""
        if field.name in defaults:
            default = "`{}`".format(json.dumps(defaults[field.name]).strip('"'))
        meaning = one_line(" ".join(paragraphs(fields_of(cls)[field.name])))
        rows.append([f"`{prefix}{field.name}`", in_words(types.type_info(field.type)), default, meaning])
    return table(["key", "type", "default", "meaning"], rows)


def config_keys(name, prefix=""):
    return key_table(pkgutil.resolve_name(f"omnirun.config.{name}"), prefix)


def config_groups():
    """The presets in conf/, and each part's options with their classes."""
    rows = [["`+runner=`", quoted(options("runner"))]]
    rows += [[f"`{group}=`", quoted(options(group))] for group in ("task", "model", "compile")]
    for part, stock in OPTIONS.items():
        choices = [f"`{x.option}` ({link(x.target.rpartition('.')[2], 'python.md')})" for x in stock]
        rows.append([f"`runner/{part}=`", ", ".join(choices)])
    return table(["group", "choices"], rows)


def part_keys():
    """The settings of every option of every part."""
    blocks = []
    for part, stock in OPTIONS.items():
        with_settings = [x.config for x in stock if attrs.fields(x.config)]
        if with_settings:
            blocks.append(f"### {part}")
        for config in with_settings:
            if len(stock) > 1:
                blocks += paragraphs(source_of(f"{config.__module__}.{config.__name__}"))
            blocks.append(key_table(config, f"runner.{part}."))
    return "\n\n".join(blocks)


def signature(function, name):
    parts = []
    is_after_star = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(parameter.kind)
        if parameter.kind is griffe.ParameterKind.keyword_only and not is_after_star:
            parts.append("*")
        is_after_star = bool(stars) or parameter.kind is griffe.ParameterKind.keyword_only
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default and not stars else ""
        parts.append(f"{stars or ''}{parameter.name}{annotation}{default}")
    prefix = "async " if "async" in function.labels else ""
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    return f"{prefix}{name}({', '.join(parts)}){returns}"


def with_comments(field):
    """A field as code, with the comments above and beside it. Most small classes describe their fields so."""
    lines = [line.strip() for line in field.module.lines]
    above = itertools.takewhile(lambda line: line.startswith("# "), reversed(lines[: field.lineno - 1]))
    _, mark, beside = lines[field.endlineno - 1].partition("  # ")
    annotation = f": {field.annotation}" if field.annotation else f" = {field.value}"
    return [*reversed(list(above)), f"{field.name}{annotation}{mark}{beside}"]


def members(path, *, all_described=True):
    """A class's fields, properties and methods. Those with a docstring make a list, and other fields a code block."""
    cls = source_of(path)
    code = []
    items = []
    for name, member in cls.members.items():
        if name.startswith("_") and name != "__call__":
            continue
        head = signature(member, name) if member.is_function else f"{name}: {member.annotation}"
        if member.docstring or all_described:
            text = textwrap.indent("\n\n".join(paragraphs(member)), "    ")
            items.append(f"- `{head}`<br>\n{text}")
        elif is_protocol(cls):
            items.append(f"- `{head}`")
        elif member.is_attribute and "property" not in member.labels and "__init__" not in cls.members:
            code += with_comments(member)
    if code:
        items.insert(0, "\n".join(["```text", *code, "```"]))
    return "\n\n".join(items)


def class_section(path, module):
    cls = source_of(path)
    if cls.name in LISTED_ELSEWHERE:
        return [*paragraphs(cls), f"[Its fields]({LISTED_ELSEWHERE[cls.name]}) are on another page."]
    if "Config" in cls.members:  # a default part, whose methods are those of its Protocol
        return paragraphs(cls)
    blocks = []
    if "__init__" in cls.members and cls.name not in MADE_BY_OMNIRUN:
        blocks.append(f"`{signature(cls['__init__'], cls.name)}`")
    blocks += paragraphs(cls)
    if bases := [link(base) for base in map(str, cls.bases) if base in module.__all__]:
        blocks.append(f"It also has the members of {' and '.join(bases)}.")
    return [*blocks, members(path, all_described=module.__name__ in FULLY_DESCRIBED)]


def is_protocol(source):
    return source.is_class and "Protocol" in map(str, source.bases)


def own_anchor(name, names):
    """Anchors ignore case, so the function `linear` needs another than the class `Linear`. Other names get None."""
    return f"{name}-function" if name[0].islower() and name.capitalize() in names else None


def index(module_name, names):
    """Links to the sections of a module's names, by their kind."""
    kinds = {"Protocols": [], "Classes": [], "Functions and other names": []}
    protocols, classes, others = kinds.values()
    for name in names:
        source = source_of(f"{module_name}.{name}")
        links = protocols if is_protocol(source) else classes if source.is_class else others
        links.append(f"[`{name}`](#{own_anchor(name, names) or name.lower()})")
    return "\n".join(f"- **{kind}:** {', '.join(links)}" for kind, links in kinds.items() if links)


def public_names(module_name, *earlier_modules):
    """An index, and a section for each name that a module exports. One that `earlier_modules` have gets only a link."""
    module = importlib.import_module(module_name)
    earlier = {name for other in earlier_modules for name in importlib.import_module(other).__all__}
    repeated = [link(name) for name in module.__all__ if name in earlier]
    names = [name for name in module.__all__ if name not in earlier]
    blocks = [index(module_name, names)]
    if repeated:
        blocks.append(f"These are described above: {', '.join(repeated)}.")
    for name in names:
        if anchor := own_anchor(name, names):
            blocks.append(f'<a id="{anchor}"></a>')
        path = f"{module_name}.{name}"
        source = source_of(path)
        blocks.append(f"### `{name}`")
        if source.is_class:
            blocks += class_section(path, module)
        elif source.is_function:
            blocks += [f"`{signature(source, name)}`", *paragraphs(source)]
        else:
            blocks += paragraphs(source)
    return "\n\n".join(filter(None, blocks))


KINDS = {
    "fields": request_fields,
    "keys": config_keys,
    "groups": config_groups,
    "parts": part_keys,
    "members": members,
    "module": public_names,
}


def regenerated(page):
    """The page's text, with each generated stretch written afresh. Raises UndescribedError."""

    def stretch(match):
        kind, *arguments = match[2].split()
        return f"{match[1]}\n{KINDS[kind](*arguments)}\n\n{match[3]}"

    return STRETCH.sub(stretch, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page))

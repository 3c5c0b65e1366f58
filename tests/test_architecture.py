import ast

from tests.helpers import ROOT

# A module may import from its own layer and from those after it.
LAYERS = [
    ("cli", "__main__"),
    ("estimate",),
    ("launch",),
    ("job", "resume"),
    ("builder", "imports", "config", "yaml_file"),
    ("trainer", "zoo"),
    ("profiler",),
    ("profiler.views", "profiler.capture"),
    ("profiler.analysis",),
    ("profiler.run",),
    ("engine",),
    ("errors", "printable", "sizes", "output_file", "registry", "__init__"),
]
FORBIDDEN = {
    "profiler.capture": ("minitrain.profiler.analysis", "minitrain.profiler.views"),
    **dict.fromkeys(
        ("profiler.views", "profiler.analysis", "profiler.run"),
        ("torch", "minitrain.engine", "minitrain.profiler.capture"),
    ),
}


def layer(module):
    parts = [
        (len(p), n, p)
        for n, own in enumerate(LAYERS)
        for p in own
        if f"{module}.".startswith(f"{p}.")
    ]
    return max(parts)[1:]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "minitrain").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "minitrain").with_suffix("").parts)
        depth, own = layer(module)
        for name in imports(path):
            assert not name.startswith(FORBIDDEN.get(own, ())), f"{module} imports {name}"
            if name.startswith("minitrain."):
                assert layer(name[10:])[0] >= depth, f"{module} imports {name}"

"""A plan as a page, as Mermaid and as text."""

import itertools
import re
from html.parser import HTMLParser

import pytest

from support import graphs
from support.newcomer import tightrope
from support.strict_engine import strict_model
from tightrope import Pipeline
from tightrope.reports.pictures.diagram import cells_of

ODD_NAME = '<b onclick="x()">"] --> `a` & #35; %%\nend'
SPEC = {
    "inputs": {"x": "tensor"},
    "models": {"deep": strict_model([4] * 50, device="toy"), "small": strict_model([2], add=3, device="cpu")},
    "nodes": {
        "far": {"op": "infer", "model": "deep"},
        "each": {
            "for_each": "far",
            "nodes": {"near": {"op": "infer", "model": "small", "in": "x", "when": "item.0 > 0"}},
        },
    },
    "outputs": {ODD_NAME: "each"},
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def plan():
    with Pipeline(SPEC, memory={"toy": "32MiB"}) as pipeline:
        return pipeline.plan()


def test_the_graph_has_devices_copies_loops_and_conditions(plan):
    drawn = [(node.kind, node.device, node.reads, node.conditions, node.loop) for node in plan.nodes]
    assert drawn == [
        ("input", "host", (), (), None),
        ("copy", "toy", (0,), (), None),
        ("infer", "toy", (1,), (), None),
        ("copy", "host", (2,), (), None),
        ("loop", "host", (3,), (), None),
        ("infer", "cpu", (0,), (4,), 4),
        ("gather", "host", (5,), (), None),
        ("output", "host", (6,), (), None),
    ]


def test_no_box_lies_on_another_or_on_an_edge(plan):
    cells = cells_of(plan.nodes)
    assert len(set(cells)) == len(cells)
    for node, (row, _) in zip(plan.nodes, cells, strict=True):
        for top, column in (cells[source] for source in (*node.reads, *node.conditions)):
            assert top < row
            assert not set(itertools.product(range(top + 1, row), [column])) & set(cells)


@pytest.mark.parametrize("draw", ["to_html", "_repr_html_"])
def test_the_page_stands_alone_and_names_stay_text(plan, draw):
    html = getattr(plan, draw)()
    page = Page(html)
    assert ODD_NAME in page.text
    assert "budget 32MiB" in page.text
    assert not {tag for tag, _ in page.elements} & {"script", "link", "img", "iframe", "b"}
    assert not {name for _, attributes in page.elements for name in attributes} & {"src", "href", "onclick"}
    assert not re.search(r"url\(|@import", html)


def test_every_step_has_a_bar_under_the_budget(plan):
    chart = Page(plan.to_html().partition("Memory on toy, step")[2].partition("</svg>")[0])
    bars = [attributes for tag, attributes in chart.elements if tag == "rect"]
    (line,) = (each["d"] for tag, each in chart.elements if tag == "path" and each["class"] == "budget")
    assert len({bar["x"] for bar in bars}) == len(plan.steps)
    assert min(float(bar["y"]) for bar in bars) >= float(re.split("[ h]", line)[1])
    assert min(float(bar["height"]) for bar in bars) >= 0


def test_mermaid_keeps_names_as_text(plan):
    text = plan.to_mermaid()
    (label,) = re.findall(r'^  n7\(\["([^"<`%]*)<br>', text, re.MULTILINE)
    assert re.sub(r"#(\d+);", lambda found: chr(int(found[1])), label) == ODD_NAME
    assert "n4 -.-> n5" in text
    assert [line.split()[0] for line in text.splitlines()[6:9]] == ["subgraph", 'n5["each/near<br>runs', "end"]


def test_fifty_segments_take_one_line_of_text(plan):
    assert re.search(r"^far .* runs deep in 50 segments; loads 50; unloads 4\d$", str(plan), re.MULTILINE)
    assert len(str(plan).splitlines()) < 25
    assert sum(step["name"] == "far" for step in plan.to_dict()["steps"]) == 50


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphs.saved(graphs.scale(), "m.onnx")
    text = "inputs: {x: tensor}\nmodels: {m: m.onnx}\nnodes:\n  größe: {op: infer, model: m}\n"
    (tmp_path / "p.yaml").write_text(text, encoding="utf-8")
    assert tightrope("plan", "p.yaml", "--mermaid", "--html", "p.html").stdout.startswith("flowchart TD\n")
    assert "größe" in Page((tmp_path / "p.html").read_text(encoding="utf-8")).text
    assert "not a page" in tightrope("plan", "--html", "p.yaml", "classify", status=2).stderr
    assert (tmp_path / "p.yaml").read_text(encoding="utf-8") == text

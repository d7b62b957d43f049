"""The HTML report, in a browser."""

import shutil

import pytest
import torch
from torch import nn

import transroad

HOSTILE = '</script><b>"x'


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 96), nn.BatchNorm1d(96).eval()
        self.register_parameter(HOSTILE, nn.Parameter(torch.ones(96)))

    def forward(self, x):
        return (self.norm(self.linear(x)) * getattr(self, HOSTILE)).softmax(-1).lgamma()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs the system's Chromium, as from `apt-get install chromium`")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize(("engine", "code"), [("native", "define void"), ("triton", "@triton.jit")])
def test_it_shows_what_the_compiler_did(browser, tmp_path, engine, code):
    with transroad.Session(engine=engine) as session:
        graph = session.add_graph(Model(), HOSTILE, example=((torch.randn(8, 64),), {}))
        report = graph.explain()
    report.to_html(path := tmp_path / "report.html")
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(path.as_uri())

    def column(section, number):
        cells = page.locator(f"#{section} tbody tr:visible td:nth-child({number})")
        return cells.all_inner_texts()

    assert (page.inner_text("h1"), page.locator("b").count()) == (HOSTILE, 0)
    assert HOSTILE in column("variables", 1)
    assert any("float32" in text for text in column("variables", 7))
    assert column("fallbacks", 1) == ["aten.lgamma.default"]
    assert "ge.max after ge.matmul" in column("fusions", 2)[0]
    assert all(float(text) > 0 for text in column("kernels", 5))
    assert len(column("kernels", 1)) == report.kernels
    assert page.locator("#arena rect").count()

    assert not page.locator("pre:visible").count()
    page.click("summary:has-text('matmul')")
    assert code in page.locator("pre:visible").last.inner_text()
    page.click("#variables th:has-text('bytes')")
    assert column("variables", 1)[0] == "linear.weight"
    assert ("transdata" if engine == "native" else "as declared") in column("variables", 3)[0]
    page.fill("header input", "<B>")
    assert column("variables", 1) == [HOSTILE]
    assert (requests, errors) == ([path.as_uri()], [])


def test_it_shows_each_pass(browser, session, tmp_path):
    graph = session.add_graph(Model(), example=((torch.randn(8, 64),), {}))
    graph.explain().to_html(path := tmp_path / "report.html")
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.goto(path.as_uri())
    page.click("nav >> text=Passes")
    row = page.locator("#passes tr", has=page.locator("summary", has_text="fuse-transdata")).first
    assert "join_transpose" in row.locator("td").last.inner_text()
    assert "expand-sorts" in page.locator("#passes .unchanged").all_inner_texts()

    row.locator("summary").click()
    row.locator("del").first.wait_for()
    assert any("ge.transdata" in text for text in row.locator("ins").all_inner_texts())
    assert "..." in row.locator("pre").inner_text()
    row.locator("input").check()
    row.locator("del").first.wait_for(state="detached")
    whole = transroad.parse(row.locator("pre").inner_text())
    assert "ge.matmul" in str(whole)
    assert (errors, page.locator("b").count()) == ([], 0)


def test_it_leaves_variables_alone_and_serves_torch_compile(session, tmp_path):
    graph = session.add_graph(nn.BatchNorm1d(4), example=((torch.randn(8, 4),), {}))
    before = session.state_dict()
    graph.explain().to_html(tmp_path / "session.html")
    torch.testing.assert_close(session.state_dict(), before)
    transroad.explain(nn.Linear(4, 4).requires_grad_(False), torch.ones(2, 4)).to_html(
        tmp_path / "c.html"
    )
    assert "kernel.contract" in (tmp_path / "c.html").read_text()

// What a cell shows while its code is folded away.
const shown = (cell) => (cell.querySelector("summary") ?? cell).textContent;

const rows = [...document.querySelectorAll("tbody tr")].map((row) => [
  row,
  [...row.cells].map(shown).join(" ").toLowerCase(),
]);
document.querySelector("header input").addEventListener("input", ({ target }) => {
  for (const [row, text] of rows) row.hidden = !text.includes(target.value.toLowerCase());
});

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const compare = (a, b) =>
      a.dataset.value
        ? a.dataset.value - b.dataset.value
        : shown(a).localeCompare(shown(b), undefined, { numeric: true });
    const cell = (row) => row.cells[heading.cellIndex];
    body.append(...[...body.rows].sort((a, b) => sign * compare(cell(a), cell(b))));
  });
}

const CONTEXT_LINES = 2;

async function unpacked(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(stream).text()).split("\n");
}

// The changed lines with a few around them, and "..." for each gap.
function changes(lines) {
  const isNear = (at) =>
    lines.slice(Math.max(at - CONTEXT_LINES, 0), at + CONTEXT_LINES + 1).some((x) => x[0] !== " ");
  return lines.flatMap((line, at) => (isNear(at) ? [line] : at && !isNear(at - 1) ? [] : [" ..."]));
}

// One element for each run of lines with the same mark, since thousands would be slow to lay out.
function runs(lines, keepsMarks) {
  const made = [];
  for (const line of lines) {
    const tag = { "+": "ins", "-": "del" }[line[0]] ?? "span";
    if (made.at(-1)?.tag !== tag) made.push({ tag, text: "" });
    made.at(-1).text += `${keepsMarks ? line : line.slice(1)}\n`;
  }
  return made.map(({ tag, text }) => Object.assign(document.createElement(tag), { textContent: text }));
}

for (const details of document.querySelectorAll("[data-diff]")) {
  const [whole, view] = ["input", "pre"].map((tag) => details.querySelector(tag));
  const draw = async () => {
    const lines = details.open ? await unpacked(details.dataset.diff) : [];
    const chosen = whole.checked ? lines.filter((line) => line[0] !== "-") : changes(lines);
    view.replaceChildren(...runs(chosen, !whole.checked));
  };
  details.addEventListener("toggle", draw);
  whole.addEventListener("change", draw);
}

// What a cell shows while its code is folded away.
const shown = (cell) => (cell.querySelector("summary") ?? cell).textContent;

const rows = [...document.querySelectorAll("tbody tr")].map((row) => [
  row,
  [...row.cells].map(shown).join(" ").toLowerCase(),
]);
document.querySelector("input").addEventListener("input", ({ target }) => {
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

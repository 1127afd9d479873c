// Pointing at a name in a legend fades the other lines.
for (const charts of document.querySelectorAll(".charts")) {
  const highlight = (event) => {
    const chosen = event.target.closest("[data-series]")?.dataset.series;
    for (const each of charts.querySelectorAll("[data-series]")) {
      each.classList.toggle("faded", chosen !== undefined && each.dataset.series !== chosen);
    }
  };
  for (const type of ["pointerover", "pointerleave", "focusin"]) charts.addEventListener(type, highlight);
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const value = (row) => Number(row.cells[heading.cellIndex]?.dataset.value ?? sign * Number.MAX_VALUE);
    body.append(...[...body.rows].sort((a, b) => sign * (value(a) - value(b))));
  });
}

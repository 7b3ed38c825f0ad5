const [WIDE_ENTRY_LENGTH, LONG_ENTRY_LENGTH] = [16, 34]; // characters

function stackIfTooWide(container) {
  container.classList.remove("stacked");
  if (container.scrollWidth <= container.clientWidth) return;
  const columns = [...container.querySelectorAll("th")].map((heading) => heading.textContent);
  for (const entry of container.querySelectorAll("td")) {
    entry.dataset.column = columns[entry.cellIndex];
    entry.classList.toggle("wide", Math.max(entry.textContent.length, entry.dataset.column.length) > WIDE_ENTRY_LENGTH);
    entry.classList.toggle("long", entry.textContent.length > LONG_ENTRY_LENGTH);
  }
  container.classList.add("stacked");
}

// Split `text` into lowercase words, without the punctuation of a pasted sentence.
function splitWords(text) {
  const words = text.toLowerCase().replace(/(?<=\d),(?=\d{3}\b)/g, "").split(/\s+/);
  return words.map((word) => word.replace(/^\(|[),:;.]+$/g, "")).filter(Boolean);
}

const isNumeric = (text) => text !== "" && !Number.isNaN(Number(text));

// `term` is a word or `name=value`. Text matches any part of it, but a number must equal the value.
function matchesTerm(word, term) {
  const [name, value] = word.includes("=") ? word.split("=") : ["", word];
  if (!isNumeric(value)) return term.includes(word);
  const [termName, termValue] = term.includes("=") ? term.split("=") : ["", term];
  return termName.includes(name) && Number(termValue) === Number(value);
}

function makeSortable(block) {
  const rows = JSON.parse(block.querySelector("script").textContent);
  rows.forEach((row) => (row.terms = splitWords(row.terms)));
  const [filter, container, body] = ["input", ".table", "tbody"].map((selector) => block.querySelector(selector));
  const headings = [...block.querySelectorAll("th")];

  function renderRows() {
    const words = splitWords(filter.value);
    const matches = rows.filter(({ terms }) => words.every((word) => terms.some((term) => matchesTerm(word, term))));
    body.replaceChildren();
    for (const { texts } of matches) {
      const tableRow = body.insertRow();
      texts.forEach((textContent, column) => {
        Object.assign(tableRow.insertCell(), { textContent, className: headings[column].className });
      });
    }
    block.querySelector("output").textContent = `${matches.length} of ${rows.length}`;
    stackIfTooWide(container);
  }

  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((first, second) => {
      const [a, b] = [first.keys[column], second.keys[column]];
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    });
    renderRows();
  }));
  filter.addEventListener("input", renderRows);
  renderRows();
}

// Rows are created when their section is first expanded, so that a large report opens quickly.
for (const block of document.querySelectorAll(".sortable")) {
  block.closest("details").addEventListener("toggle", () => makeSortable(block), { once: true });
}

function fitTables(root) {
  for (const container of root.querySelectorAll(".table")) {
    if (!container.closest("details:not([open])")) stackIfTooWide(container);
  }
}
let fittedWidth = innerWidth;
fitTables(document);
document.addEventListener("toggle", (event) => fitTables(event.target), true);
addEventListener("resize", () => {
  if (fittedWidth !== innerWidth) fitTables(document); // on a phone, scrolling changes the height
  fittedWidth = innerWidth;
});

// Only one page of rows is ever laid out, and only its pictures are decoded.
const PAGE_SIZE = 50;
const byId = (id) => document.getElementById(id);
const rows = [...byId("rows").rows];
const texts = new Map(rows.map((row) => [row, row.textContent.toLowerCase()]));
const collator = new Intl.Collator(undefined, { numeric: true });
byId("rows").remove();
let start = 0;

function show(from) {
  const words = byId("search").value.toLowerCase();
  const status = byId("status").value;
  const matching = rows.filter((row) => (!status || row.dataset.status === status) && texts.get(row).includes(words));
  start = from;
  const page = matching.slice(start, start + PAGE_SIZE);
  for (const image of page.flatMap((row) => [...row.querySelectorAll("img:not([src])")])) image.src = image.dataset.src;
  byId("page").replaceChildren(...page);
  byId("shown").textContent = page.length ? `${start + 1} to ${start + page.length} of ${matching.length}` : "No match";
  byId("previous").disabled = start === 0;
  byId("next").disabled = start + PAGE_SIZE >= matching.length;
}

function sortBy(heading) {
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : "descending" in heading.dataset;
  const numeric = "numeric" in heading.dataset;
  const keyOf = (cell) => (numeric ? Number(cell.dataset.value) : cell.textContent);
  const keys = new Map(rows.map((row) => [row, keyOf(row.cells[heading.cellIndex])]));
  const compare = numeric ? (a, b) => a - b : collator.compare;
  rows.sort((a, b) => compare(keys.get(a), keys.get(b)) * (descending ? -1 : 1));
  document.querySelector("th[aria-sort]").removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  show(0);
}

function turn(pages) {
  show(start + pages * PAGE_SIZE);
  document.querySelector("dl").scrollIntoView();
}

for (const button of document.querySelectorAll("th button")) button.onclick = () => sortBy(button.parentElement);
byId("search").oninput = byId("status").onchange = () => show(0);
byId("heat").onchange = () => document.body.classList.toggle("plain", !byId("heat").checked);
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
show(0);

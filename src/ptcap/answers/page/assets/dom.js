// Names come from the traced program: they are only ever set as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function fill(parent, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) fragment.append(child);
  parent.replaceChildren(fragment);
}

// A drag that selects a name ends in a click, which should do nothing more.
export function isSelecting(event) {
  const selection = getSelection();
  return !event.shiftKey && !selection.isCollapsed && event.detail < 2 &&
      event.currentTarget.contains(selection.anchorNode);
}

export const hasModifier = (event) => event.ctrlKey || event.altKey || event.metaKey;

let ids = 0;

// Focus stays on `owner`, which is never redrawn. The cursor is the child that it stands for.
export function setCursor(owner, child) {
  owner.querySelector(".cursor")?.classList.remove("cursor");
  if (!child) return owner.removeAttribute("aria-activedescendant");
  child.classList.add("cursor");
  owner.setAttribute("aria-activedescendant", child.id ||= `item-${++ids}`);
}

const STEPS = {ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, PageDown: 10, PageUp: -10,
               Home: -Infinity, End: Infinity};

// Makes a list one stop for Tab. `choose` gets the index of a row that is clicked or entered.
export function makeList(owner, rows, choose, onMove = () => {}) {
  const indexOf = (row) => Array.prototype.indexOf.call(rows.children, row);
  const cursor = () => rows.querySelector(".cursor");
  owner.addEventListener("focus", () => {
    if (!cursor() && owner.matches(":focus-visible")) setCursor(owner, rows.firstElementChild);
  });
  rows.addEventListener("mousedown", (event) => event.shiftKey && event.preventDefault());
  rows.addEventListener("click", (event) => {
    const row = event.target.closest("tr, [role=option]");
    if (!row || isSelecting(event)) return;
    setCursor(owner, row);
    choose(indexOf(row), event);
  });
  owner.addEventListener("keydown", (event) => {
    if (event.target !== owner || hasModifier(event) || !rows.children.length) return;
    if (event.key in STEPS) {
      const wanted = indexOf(cursor()) + STEPS[event.key];
      const row = rows.children[Math.max(0, Math.min(wanted, rows.children.length - 1))];
      setCursor(owner, row);
      row.scrollIntoView({block: "nearest"});
      onMove(row);
    } else if (event.key === "Enter" || event.key === " ") {
      choose(Math.max(indexOf(cursor()), 0), event);
    } else {
      return;
    }
    event.preventDefault();
  });
}

export function option(...children) {
  const row = element("div", "", ...children);
  row.setAttribute("role", "option");
  return row;
}

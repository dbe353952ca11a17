// DOM builders. Strings only become text nodes, so user data is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

/** createElement("p.muted", "text", child). Children that are null, false or "" are omitted. */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function setStyle(element, style) {
  Object.assign(element.style, style);
  return element;
}

/** A heading that starts with ">" marks a numeric column. */
export function createTable(headings, rows, className = "wide") {
  const labels = headings.map((heading) => heading.replace(/^>/, ""));
  const createRow = (tag, contents) =>
    createElement("tr", contents.map((content, column) => {
      const cell = createElement(headings[column].startsWith(">") ? `${tag}.number` : tag, content);
      cell.dataset.label = labels[column];
      return cell;
    }));
  return createElement(
    `table.${className}`,
    createElement("thead", createRow("th", labels)),
    createElement("tbody", rows.map((row) => createRow("td", row))),
  );
}

export const createCard = (title, ...children) =>
  createElement("article.card", createElement("div.heading", createElement("h2", title)), ...children);

export const createBadge = (text, tone) => createElement(`span.badge.${tone}`, text);

export const createCommand = (command) => createElement("code.command", command);

export const createEmptyState = (text, command, tag = "p") =>
  createElement(`${tag}.empty`, text, command && createCommand(command));

export const createDescriptionList = (className, entries) =>
  createElement(
    `dl.${className}`,
    entries.map(([term, value]) => createElement("div", createElement("dt", term), createElement("dd", value))),
  );

export function createBar(fraction, tone = "") {
  const width = `${100 * Math.min(1, Math.max(0, fraction || 0))}%`;
  return createElement(`span.bar.${tone}`, setStyle(createElement("i"), { width }));
}

/** The second click of a double click is ignored: the first may have moved another button under it. */
export function createButton(selector, onClick, ...children) {
  const button = createElement(selector, ...children);
  button.onclick = (event) => event.detail > 1 || button.ariaDisabled === "true" || onClick();
  return button;
}

const renderedJson = new WeakMap();

/** Skips rendering if `data` is unchanged, which preserves the text selection and the focus. */
export function renderIfChanged(container, data, createChildren) {
  const json = JSON.stringify(data);
  if (renderedJson.get(container) === json) return;
  renderedJson.set(container, json);
  container.replaceChildren(...createChildren(data));
}

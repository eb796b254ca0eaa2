// DOM helpers. Strings are always inserted as text nodes, so user data cannot inject markup.

/**
 * `h("a.button.primary", {href, onclick}, "Text", child, [more])`. The properties are optional.
 * Children and properties that are null, undefined or false are left out.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  setChildren(element, rest);
  for (const [name, value] of Object.entries(properties)) {
    if (!isPresent(value)) continue;
    if (name === "style")
      Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else if (name.includes("-") || name === "list") element.setAttribute(name, value);
    else element[name] = value;
  }
  return element;
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

const isPresent = (value) => value != null && value !== false;

let lastId = 0;
export const generateId = () => `element-${++lastId}`;

/** A template tag that URI-encodes its values: encodePath`jobs/${id}`. */
export const encodePath = (parts, ...values) =>
  String.raw(parts, ...values.map(encodeURIComponent));

/** Navigates to `hash`, or re-renders the page if `hash` is the current fragment. */
export function navigate(hash = location.hash) {
  if (hash === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = hash;
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** Returns a function that calls `callback` 300 ms after its own last call. */
export function debounce(callback) {
  let timer;
  return (...args) => {
    clearTimeout(timer);
    timer = setTimeout(callback, 300, ...args);
  };
}

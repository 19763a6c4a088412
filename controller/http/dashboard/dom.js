// This module builds DOM elements. A string always becomes a text node, so text that a job wrote is
// never parsed as HTML.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === 'style') {
      for (const [property, setting] of Object.entries(value)) element.style.setProperty(property, setting);
    } else if (name.startsWith('on')) {
      element.addEventListener(name.slice(2), value);
    } else {
      element.setAttribute(name, value);
    }
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// Creates an element, as in h('div.card.wide', {id: 'x'}, ...children). The attributes are
// optional. Arrays of children are flattened, and falsy children other than 0 are skipped.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = document.createElement(tag);
  element.className = classes.join(' ');
  return fill(element, children[0]?.constructor === Object ? children.shift() : {}, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}

// Returns an element with a show(data) method. It is redrawn only when the data changes, so that a
// refresh does not clear the user's text selection.
export function panel(selector, draw) {
  const element = h(selector);
  let drawn;
  element.show = (data) => {
    const key = JSON.stringify(data);
    if (key === drawn) return;
    drawn = key;
    element.hidden = !data;
    element.replaceChildren(...present([data && draw(data)]));
  };
  return element;
}

export const heading = (title, ...aside) => h('header', h('h2', title), h('div.aside', aside));

export const pill = (state) => h(`span.pill.${state.toLowerCase()}`, state);

export function settingChips(settings, most = 6) {
  const all = Object.entries(settings).sort().map(([key, value]) => `${key}=${value}`);
  return all.length > 0 && h('div.chips', {title: all.join('\n')},
    all.slice(0, most).map((text) => h('span.chip', text)), all.length > most && h('span.dim', `and ${all.length - most} more`));
}

export function meter(share, tone = '') {
  return h('div.meter', h(`i.${tone}`, {style: {width: `${100 * Math.min(share || 0, 1)}%`}}));
}

export function showTip(event, title, ...lines) {
  const tip = document.getElementById('tip');
  tip.replaceChildren(h('b', title), ...present(lines).map((line) => h('div', line)));
  tip.hidden = false;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 12)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
}

export function hideTip() {
  document.getElementById('tip').hidden = true;
}

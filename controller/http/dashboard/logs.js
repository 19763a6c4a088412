// This module shows the end of one actor's log and follows it, like `tail -f`.

import {get} from './api.js';
import {h, heading} from './dom.js';
import {labelOf} from './format.js';

const SHOWN_BYTES = 100000;
// Matches ANSI escape sequences for colours and cursor movement, which are removed from the log.
const ESCAPES = /\x1b\[[\d;?]*[A-Za-z]/g;

export function logView(job) {
  const text = h('pre.log', {tabindex: 0});
  const trouble = h('span.warn');
  const choice = h('select', {'aria-label': 'Actor', onchange: () => choose(choice.value)});
  const element = h('section.card', heading('Log', trouble, choice), text);
  let tail;
  let listed;
  let chosen;

  async function read() {
    const own = tail;
    if (own.reading) return;
    own.reading = true;
    try {
      const query = new URLSearchParams({actor: own.actor, offset: own.offset});
      const response = await get(`api/jobs/${encodeURIComponent(job)}/log?${query}`);
      const bytes = await response.arrayBuffer();
      if (own !== tail) return;
      trouble.textContent = '';
      // If the log grows faster than it is read, the next read skips ahead to its end.
      own.offset = bytes.byteLength > SHOWN_BYTES ? -SHOWN_BYTES : Number(response.headers.get('Log-Offset')) + bytes.byteLength;
      if (bytes.byteLength === 0) return;
      const atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
      text.append(own.decoder.decode(bytes, {stream: true}).replace(ESCAPES, ''));
      if (text.textContent.length > 2 * SHOWN_BYTES) text.textContent = text.textContent.slice(-SHOWN_BYTES);
      if (atEnd) text.scrollTop = text.scrollHeight;
    } catch (error) {
      if (own === tail) trouble.textContent = error.message;
    } finally {
      own.reading = false;
    }
  }

  function follow(actor) {
    tail = {actor, offset: -SHOWN_BYTES, decoder: new TextDecoder()};
    choice.value = actor;
    text.textContent = '';
    read();
  }

  function show({actors, error}) {
    element.hidden = actors.length === 0;
    if (element.hidden) return;
    const labels = actors.map(labelOf);
    if (String(labels) !== listed) choice.replaceChildren(...labels.map((label) => h('option', label)));
    listed = String(labels);
    const wanted = chosen ?? labelOf(error?.culprits[0] ?? actors[0]);
    if (wanted !== tail?.actor) return follow(wanted);
    choice.value = tail.actor;
    read();
  }

  function choose(actor) {
    follow(chosen = actor);
    element.scrollIntoView({behavior: 'smooth', block: 'nearest'});
  }
  return {element, show, choose};
}

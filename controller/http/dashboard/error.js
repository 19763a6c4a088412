// This module draws a job's error: the culprits, who waited for whom, and the stack trace.

import {h, heading} from './dom.js';
import {count, duration, expandActors, labelOf} from './format.js';

const MOST_CULPRITS = 8;
// The kinds of trace, most informative first. The first one that an error has is shown in full.
const TRACES = [['traceback', 'Traceback'], ['stack', 'Stack'], ['log_tail', 'End of the log']];

export function drawWaits(waits, culprits) {
  const chip = (list) => h(`span.chip${expandActors(list).every((label) => culprits.has(label)) ? '.culprit' : ''}`, list);
  return h('div.waits', waits.map(({waiters, awaited, place}) => [
    h('span.chip.waiter', waiters),
    h('span.arrow', place),
    awaited ? chip(awaited) : h('span.dim', place === 'replies' ? 'on their way' : 'all have entered'),
  ]));
}

export function drawIncidents(incidents) {
  const cost = (recovery) => recovery ?
    `recovered in ${duration(recovery.seconds)} from ${recovery.source}, with ${count(recovery.steps_lost, 'step')} to do again` :
    'not recovered so far';
  return [
    heading('Recoveries'),
    incidents.toReversed().map(({kind, step, time, summary, recovery}) => h('div.incident',
      h('div.line', h('span.chip', kind), h('span.dim', step > 0 && `step ${step} · `, `${new Date(time).toLocaleString()} · ${cost(recovery)}`)),
      h('p', summary))),
  ];
}

function drawEvidence(value) {
  if (Array.isArray(value)) return h('pre', value.join('\n'));
  if (value === null || typeof value !== 'object') return h('pre', String(value));
  return h('dl', Object.keys(value).sort().map((name) => [h('dt', name), h('dd', drawEvidence(value[name]))]));
}

export function drawError({error, waits}) {
  const {waiting, ...evidence} = error.evidence ?? {};
  const [trace, title] = TRACES.find(([name]) => evidence[name]) ?? [];
  const frames = evidence[trace];
  delete evidence[trace];
  const {culprits} = error;
  const section = (name, ...content) => h('div', h('h2', name), content);
  return [
    h('div.line', h('span.kind', error.kind),
      h('span.dim', [error.step > 0 && `step ${error.step}`, error.phase, new Date(error.time).toLocaleString()].filter(Boolean).join(' · '))),
    h('p.summary', error.summary),
    error.hint && h('p.hint', error.hint),
    h('div.pair',
      h('div.stack',
        culprits.length > 0 && section('At fault', h('div.chips',
          culprits.slice(0, MOST_CULPRITS).map((actor) => h('span.chip.culprit', `${labelOf(actor)} on ${actor.node}`)),
          culprits.length > MOST_CULPRITS && h('span.dim', `and ${culprits.length - MOST_CULPRITS} more`))),
        waits.length > 0 && section('Who waited for whom', drawWaits(waits, new Set(culprits.map(labelOf))))),
      frames && section(culprits.length > 0 ? `${title} of ${labelOf(culprits[0])}` : title, h('pre.trace', frames))),
    Object.keys(evidence).length > 0 && h('details', h('summary', 'More evidence'), drawEvidence(evidence)),
  ];
}

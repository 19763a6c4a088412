// This module draws a timeline of the latest steps, which shows the time spent in each phase.

import {h, heading, hideTip, showTip} from './dom.js';
import {duration, percent} from './format.js';

const lengthOf = (step) => Math.max(0, ...step.timeline.map((span) => span.start + span.seconds));

export function drawTimeline({steps, now}) {
  const spans = steps.flatMap((step) => step.timeline);
  const phases = Map.groupBy(spans, (span) => span.phase);
  const names = [...phases.keys()];
  const tone = (phase) => ({'--tone': `var(--series-${names.indexOf(phase) % 6})`});
  const total = (some) => some.reduce((seconds, span) => seconds + span.seconds, 0);
  const longest = Math.max(...steps.map(lengthOf));

  const bar = (span, step) => h('i', {
    style: {...tone(span.phase), left: `${100 * span.start / longest}%`, width: `${100 * span.seconds / longest}%`},
    onpointermove: (event) => showTip(event, span.phase, `${duration(span.seconds)} in step ${step.step}`),
    onpointerleave: hideTip,
  });
  return [
    heading('Phases of a step', now),
    h('div.timeline', steps.toReversed().map((step) => [
      h('span.number', step.step),
      h('div.spans', step.timeline.map((span) => bar(span, step))),
      h('span.number', duration(lengthOf(step))),
    ])),
    h('div.legend', names.map((name) =>
      h('span.key', h('i.cell.toned', {style: tone(name)}), `${name} ${percent(total(phases.get(name)) / total(spans))}`))),
  ];
}

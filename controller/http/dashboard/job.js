// This module assembles the page of one job.

import {getJson} from './api.js';
import {drawCurves} from './curves.js';
import {h, heading, meter, panel, pill} from './dom.js';
import {drawError, drawIncidents, drawWaits} from './error.js';
import {age, count, duration, number} from './format.js';
import {rankGrid} from './grid.js';
import {logView} from './logs.js';
import {drawTimeline} from './timeline.js';

const hasTimeline = (history) => history.steps.some((step) => step.timeline.length > 0);

// Returns a line on what the job is doing. A driver need not report steps or phases, so either may
// be missing. Once the job has a timeline, the timeline shows the phase instead.
function doing({job, history, phase, messages}) {
  if (job.waiting_for) return `Waiting for ${job.waiting_for}`;
  if (job.ended || hasTimeline(history)) return '';
  return [phase !== 'startup' && phase, messages.at(-1)].filter(Boolean).join(' · ') || (job.step > 0 ? '' : phase);
}

function headline(detail) {
  const {job, history} = detail;
  const left = job.state === 'RUNNING' ? history?.steps.at(-1)?.seconds_left : undefined;
  const nodes = new Set(job.actors.map((actor) => actor.node)).size;
  return {
    id: job.id, folder: job.run_folder, name: job.name, state: job.state, step: job.step, steps: job.total_steps,
    facts: [job.id, job.slots > 0 && count(job.slots, 'slot'), nodes > 0 && count(nodes, 'node'), age(job)].filter(Boolean).join(' · '),
    now: doing(detail),
    left: left > 0 ? `${duration(left)} left` : '',
  };
}

function drawHeadline({id, folder, name, state, facts, now, step, steps, left}) {
  document.title = `${name} · rankherd`;
  const unit = steps > 0 ? ` / ${count(steps, 'step')}` : step === 1 ? ' step' : ' steps';
  return [
    h('div.title', h('div.line', h('h1', name), pill(state)), h('div.id', facts),
      folder && h('a.more', {href: `#run=${encodeURIComponent(id)}`}, 'Settings, validation and all samples'), now && h('p.now', now)),
    (steps > 0 || step > 0) && h('div.steps',
      h('div.line', h('span.value', step.toLocaleString('en'), h('small', unit)), h('span.dim', left)),
      steps > 0 && meter(step / steps, state.toLowerCase())),
  ];
}

function drawPart({text, sampled}) {
  const title = sampled ? 'sampled by the policy, and trained on' : 'only read by the policy';
  return h(sampled ? 'div.sampled' : 'div.read', {title}, text.trim());
}

function drawSamples({samples, step}) {
  const groups = Map.groupBy(samples, (sample) => sample.prompt);
  const beats = (reward, others) => others.some((other) => reward > other.reward);
  return [
    heading('Sampled completions', `step ${step}`),
    h('div.samples', [...groups].map(([prompt, responses]) => h('div.sample',
      h('div.prompt', h('div', prompt)),
      responses.map(({response, reward, parts}) => h('div.response',
        reward !== undefined && h(`span.score${beats(reward, responses) ? '.best' : ''}`, {title: 'reward'}, number(reward)),
        h('div', parts.length > 0 ? parts.map(drawPart) : response || h('span.dim', '(empty)'))))))),
  ];
}

function drawSuspects(actors) {
  return [
    heading('Standing still'),
    actors.map(({role, rank, detail, stack}) => [h('p', `${role}/${rank} ${detail}`), h('pre', stack.split('\n').slice(0, 8).join('\n'))]),
  ];
}

export function jobPage(id) {
  const logs = logView(id);
  const grid = rankGrid((label) => logs.choose(label));
  const head = panel('section.headline', drawHeadline);
  const error = panel('section.card.error', drawError);
  const incidents = panel('section.card.incidents', drawIncidents);
  const stall = panel('section.card', (waits) => [heading('Who waits for whom'), drawWaits(waits, new Set())]);
  const suspects = panel('section.card', drawSuspects);
  const curves = panel('section.figures', drawCurves);
  const timeline = panel('section.card', drawTimeline);
  const samples = panel('section.card', drawSamples);
  const parts = [head, error, incidents, suspects, stall, grid.element, curves, timeline, samples, logs.element];
  for (const part of parts) part.hidden = true;
  const board = h('div.board', parts);

  async function refresh() {
    const detail = await getJson(`api/jobs/${encodeURIComponent(id)}`);
    const {job, history, waits} = detail;
    head.show(headline(detail));
    error.show(job.error ? {error: job.error, waits} : null);
    incidents.show(job.incidents.length > 0 ? job.incidents : null);
    // The grid of a small job is narrow enough for the timeline to fit beside it.
    const isSmall = job.slots <= 12 && new Set(job.actors.map((actor) => actor.node)).size <= 4;
    const [timed, sampled] = [hasTimeline(history), history.samples.length > 0];
    const paired = isSmall ? [timed && [grid.element, timeline], sampled && [samples, logs.element]].flat()
                           : timed && sampled ? [timeline, samples] : [];
    for (const part of parts) part.classList.toggle('half', paired.includes(part));
    grid.show(job, waits, detail.meshes);
    const still = job.actors.filter((actor) => actor.state === 'SUSPECT' && actor.stack).slice(0, 3);
    suspects.show(still.length > 0 ? still.map(({role, rank, detail, stack}) => ({role, rank, detail, stack})) : null);
    stall.show(job.actors.some((actor) => actor.state === 'SUSPECT') && waits.length > 0 ? waits : null);
    curves.show(history.curves.length > 0 ? history.curves : null);
    timeline.show(timed ? {
      steps: history.steps,
      now: job.state === 'RUNNING' ? `now: ${detail.phase}, for ${duration(detail.phase_seconds)}` : '',
    } : null);
    samples.show(sampled ? {samples: history.samples, step: history.step_of_samples} : null);
    logs.show(job);
  }
  return {element: board, refresh};
}

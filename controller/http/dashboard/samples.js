// This module is the browser of a run's samples, which the server filters and cuts into pages.

import {getJson} from './api.js';
import {h, heading, panel} from './dom.js';
import {count, number} from './format.js';

const PAGE = 20;

const asText = (value) => typeof value === 'string' ? value : JSON.stringify(value);
const entriesOf = (value) => Object.entries(value ?? {});

function drawMessage(message) {
  const parts = [message?.reasoning_content, message?.content, message?.tool_calls].filter(Boolean);
  return h(message?.role === 'assistant' ? 'div.sampled' : 'div.read', {title: asText(message?.role)}, parts.map((part) => h('div', asText(part))));
}

function drawSample(sample, follow) {
  const facts = [`step ${sample.step}`, sample.source, sample.stop === 'length' && 'cut off', sample.dropped && 'dropped'];
  const details = [
    sample.answer && ['answer', sample.answer], sample.failure && ['failure', sample.failure],
    ...entriesOf(sample.rewards).map(([name, value]) => [name, number(value)]), ...entriesOf(sample.notes)].filter(Boolean);
  const hasMessages = Array.isArray(sample.messages);
  return h('div.sample',
    h('div.line', h('span.id', facts.filter(Boolean).map(asText).join(' · ')),
      Number.isInteger(sample.row) && h('button.follow', {title: 'Follow this prompt through training', onclick: () => follow(sample.row)}, `row ${sample.row}`)),
    !hasMessages && h('div.prompt', h('div', asText(sample.prompt))),
    h('div.response', h('span.score', {title: 'reward'}, number(sample.reward)),
      h('div', hasMessages ? sample.messages.map(drawMessage) : asText(sample.response) || h('span.dim', '(empty)'))),
    details.length > 0 && h('dl', details.map(([name, value]) => [h('dt', name), h('dd', asText(value))])));
}

// Returns an element whose show(run) takes the run's summary.
export function sampleBrowser(id) {
  const input = (name, label, attributes = {}) => h('input', {name, type: 'number', placeholder: label, 'aria-label': label, ...attributes});
  const select = (name, label, options) => h('select', {name, 'aria-label': label}, options.map(([value, text]) => h('option', {value}, text)));
  const form = h('form.line.controls', {onchange: () => turnTo(0), onsubmit: (event) => event.preventDefault()},
    select('validation', 'Kind of samples', [['', 'training'], ['1', 'validation']]),
    input('step', 'step', {min: 0}), input('row', 'row', {min: 0}), input('source', 'source', {type: 'text'}),
    input('min_reward', 'least reward', {step: 'any'}), input('max_reward', 'most reward', {step: 'any'}),
    select('order', 'Order', [['', 'in step order'], ['best', 'best first'], ['worst', 'worst first']]));
  const fields = form.elements;
  const follow = (row) => {
    [fields.row.value, fields.step.value, fields.order.value] = [row, '', ''];
    turnTo(0);
  };
  const list = panel('div.stack', ({samples, total, skip, refusal}) => refusal ? h('p.empty', refusal) : [
    h('div.line.controls', h('span.dim.total', total > 0 ? `${skip + 1} to ${Math.min(total, skip + PAGE)} of ${count(total, 'sample')}` : 'No sample fits.'),
      skip > 0 && h('button', {onclick: () => turnTo(skip - PAGE)}, 'Previous'),
      skip + PAGE < total && h('button', {onclick: () => turnTo(skip + PAGE)}, 'Next')),
    samples.map((sample) => drawSample(sample, follow))]);
  let [latest, hasBegun] = [0, false];

  async function turnTo(skip) {
    const filters = [...new FormData(form)].filter(([, value]) => value !== '');
    const query = new URLSearchParams([...filters, ['run', id], ['skip', skip], ['limit', PAGE]]);
    const request = ++latest;
    const found = await getJson(`api/runs/samples?${query}`).catch((error) => ({refusal: error.message}));
    if (request === latest) list.show({...found, skip});
  }

  // The list does not follow a live run, so that it stays still while it is read.
  function show({sampled_step: sampled, validated_step: validated}) {
    if (hasBegun || (sampled ?? validated) === null) return;
    hasBegun = true;
    [fields.validation.value, fields.step.value] = [sampled === null ? '1' : '', sampled ?? validated];
    fields.validation.addEventListener('change', () => fields.step.value = '');
    return turnTo(0);
  }
  list.show({refusal: 'The run has no samples yet.'});
  return Object.assign(h('section.card.browser', heading('Samples'), form, list), {show});
}

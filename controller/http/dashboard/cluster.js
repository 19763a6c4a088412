// This module draws the cluster page, which lists the jobs, and the nodes with their load.

import {getJson} from './api.js';
import {h, heading, hideTip, meter, panel, pill, settingChips, showTip} from './dom.js';
import {age, byName, count, gibibytes, moment, number, percent} from './format.js';

// With more nodes than this, each node is drawn as a small square instead of a card.
const MOST_NODE_CARDS = 48;
const MOST_JOBS = 100;

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const takenSlots = (node) => node.state === 'LOST' ? 0 : node.slots - node.free_slots - node.set_aside.length;
const isTroubled = (node) => node.state !== 'READY' || node.set_aside.length > 0;

function totals({nodes, jobs}) {
  const present = nodes.filter((node) => node.state !== 'LOST');
  const inState = (state) => jobs.filter((job) => job.state === state).length;
  return [
    ['Nodes ready', nodes.filter((node) => node.state === 'READY').length, nodes.length],
    ['Slots in use', sum(present, takenSlots), sum(present, (node) => node.slots)],
    ['Jobs running', inState('RUNNING') + inState('RECOVERING')],
    ['Jobs waiting', inState('PENDING')],
  ];
}

function drawTotals(figures) {
  return figures.map(([name, value, of]) => h('div.card.figure',
    h('h2', name),
    h('div.value', value.toLocaleString('en'), of !== undefined && h('small', ` / ${of.toLocaleString('en')}`))));
}

function jobRow(job) {
  const remark = job.error ? h('span.bad', job.error.kind, ' ', h('span.dim', job.error.summary))
                           : job.waiting_for && h('span.dim', `waits for ${job.waiting_for}`);
  return h('tr',
    h('td.name', h('a', {href: `#job=${encodeURIComponent(job.id)}`}, job.name), h('div.id', job.id),
      h('div.id', job.run_folder)),
    h('td', pill(job.state)),
    h('td.progress', job.total_steps > 0 ?
      [meter(job.step / job.total_steps, job.state.toLowerCase()), h('span.dim', `${job.step} / ${job.total_steps}`)] :
      job.step > 0 && h('span.dim', job.step)),
    h('td.number', {title: job.figure_name}, number(job.figure)), h('td.number', moment(job.started)),
    h('td.number', job.slots), h('td.number', job.priority), h('td.number', job.age),
    h('td.remark', remark, settingChips(job.differing_settings)));
}

function drawJobs({jobs, all}) {
  const columns = ['Job', 'State', 'Steps', 'Latest', 'Started', 'Slots', 'Priority', 'Time', ''];
  return [
    heading('Jobs', all > jobs.length && `the first ${jobs.length} of ${all}`, all > 0 && h('a.more', {href: '#runs'}, 'Compare runs')),
    all === 0 ? h('p.empty', 'No job has been submitted.')
              : h('div.scroll', h('table', h('tr', columns.map((name) => h('th', name))), jobs.map(jobRow))),
  ];
}

// Returns a node's load meters, each as [name, fraction in use, text to show].
function loadsOf({load}) {
  if (!load) return [];
  const memory = ({memory_used_bytes: used, memory_bytes: all}) => [used / all, gibibytes(used, all)];
  const {gpus} = load;
  return [
    ['CPU', load.cpu_utilization, percent(load.cpu_utilization)],
    ['Memory', ...memory(load)],
    ...(gpus ? [['GPUs', gpus.utilization, percent(gpus.utilization)], ['GPU memory', ...memory(gpus)]] : []),
  ];
}

const setAsideLines = (node) => node.set_aside.map(({slot, reason}) => `Slot ${slot} is set aside: ${reason}`);

function nodeCard(node) {
  const squares = (many, kind) => Array.from({length: many}, () => h(`i.cell.${kind}`));
  const labels = Object.entries(node.labels).map(([name, value]) => `${name}=${value}`).sort();
  return h('div.node',
    h('header', h('b', node.name), pill(node.state)),
    h('div.id', `${node.address} · ${count(node.slots, `${node.device} slot`)}`),
    h('div.slots', squares(takenSlots(node), 'working'), squares(node.set_aside.length, 'suspect'), squares(node.free_slots, 'idle')),
    h('div.loads', loadsOf(node).map(([name, share, text]) => [h('span', name), meter(share), h('span.number', text)])),
    labels.length > 0 && h('div.chips', labels.map((label) => h('span.chip', label))),
    setAsideLines(node).map((line) => h('p.warn', line)));
}

function nodeSquare(node) {
  const loads = loadsOf(node);
  const [, busy = 0] = loads[2] ?? loads[0] ?? [];
  return h(`i.cell.${node.state === 'LOST' ? 'failed' : isTroubled(node) ? 'suspect' : 'heat'}`, {
    style: {'--heat': percent(busy)},
    onpointermove: (event) => showTip(event, `${node.name} · ${node.state}`,
      `${node.free_slots} of ${count(node.slots, 'slot')} free`,
      loads.map(([name, , text]) => `${name} ${text}`), setAsideLines(node)),
    onpointerleave: hideTip,
  });
}

function drawNodes(nodes) {
  if (nodes.length === 0) return [heading('Nodes'), h('p.empty', 'No agent has joined.')];
  if (nodes.length <= MOST_NODE_CARDS) return [heading('Nodes'), h('div.nodes', nodes.map(nodeCard))];
  return [
    heading('Nodes', 'the stronger the blue, the busier'),
    h('div.node-map', nodes.map(nodeSquare)),
    h('div.nodes', nodes.filter(isTroubled).slice(0, MOST_NODE_CARDS).map(nodeCard)),
  ];
}

export function clusterPage() {
  const warning = panel('p.card.warn', (text) => text);
  const figures = panel('section.figures', drawTotals);
  const jobs = panel('section.card', drawJobs);
  const nodes = panel('section.card', drawNodes);
  const parts = [warning, figures, jobs, nodes];
  for (const part of parts) part.hidden = true;
  document.title = 'rankherd';

  async function refresh() {
    const status = await getJson('api/status?brief');
    const order = (job) => job.ended ? 2 : job.state === 'PENDING' ? 1 : 0;
    const listed = status.jobs.toReversed().sort((one, other) => order(one) - order(other)).slice(0, MOST_JOBS);
    warning.show(status.warning ?? null);
    figures.show(totals(status));
    jobs.show({jobs: listed.map((job) => ({...job, age: age(job)})), all: status.jobs.length});
    nodes.show(status.nodes.sort((one, other) => byName(one.name, other.name)));
  }
  return {element: h('div.stack', parts), refresh};
}

// This module draws a grid with a square for each actor. Roles are rows and nodes are columns.
// Columns that do not fit the page's width wrap into a further band of rows.

import {h, heading, hideTip, panel, showTip} from './dom.js';
import {byName, expandActors, labelOf} from './format.js';

const KINDS = ['working', 'waiting', 'idle', 'starting', 'slow', 'suspect', 'failed', 'stopped'];
const ROLE_COLUMN = 84;

// Returns the size of a square, the gap between squares and the gap between nodes, in pixels.
function scaleFor(ranks) {
  if (ranks <= 16) return {cell: 30, gap: 5, apart: 26};
  if (ranks <= 128) return {cell: 18, gap: 3, apart: 16};
  return ranks <= 2048 ? {cell: 8, gap: 2, apart: 9} : {cell: 5, gap: 1, apart: 5};
}

// Returns the elements of the grid's bands, and adds each square to the map `squares` under its
// actor's label.
function layOut(actors, width, squares) {
  const byRole = Map.groupBy(actors, (actor) => actor.role);
  const roles = [...byRole.keys()].sort((one, other) => byRole.get(other).length - byRole.get(one).length);
  const nodes = [...Map.groupBy(actors, (actor) => actor.node)]
    .sort(([one], [other]) => byName(one, other))
    .map(([name, own]) => ({name, roles: Map.groupBy(own, (actor) => actor.role)}));

  const {cell, gap, apart} = scaleFor(byRole.get(roles[0]).length);
  const room = Math.max(width - ROLE_COLUMN, 120);
  const most = Math.max(...nodes.flatMap((node) => [...node.roles.values()].map((own) => own.length)));
  const across = Math.min(most, Math.floor((room - apart) / (cell + gap)));
  const column = Math.max(across * (cell + gap) - gap, cell > 8 ? 64 : 0);
  const perBand = Math.max(Math.floor(room / (column + apart)), 1);

  const square = (actor) => {
    const element = h('i.cell', {'data-actor': labelOf(actor)}, cell >= 30 && actor.rank);
    squares.set(labelOf(actor), element);
    return element;
  };
  const bands = [];
  for (let first = 0; first < nodes.length; first += perBand) {
    const band = nodes.slice(first, first + perBand);
    const style = {
      'grid-template-columns': `${ROLE_COLUMN - apart}px repeat(${band.length}, ${column}px)`,
      '--cell': `${cell}px`, '--gap': `${gap}px`, '--apart': `${apart}px`,
    };
    bands.push(h(`div.band${cell <= 8 ? '.dense' : ''}`, {style},
      h('span'), band.map((node) => h('span.node-name', {'data-node': node.name, title: node.name}, node.name)),
      roles.filter((role) => band.some((node) => node.roles.has(role))).map((role) => [
        h('span.role', {title: role}, role),
        band.map((node) => h('div.cells', (node.roles.get(role) ?? []).map(square))),
      ])));
  }
  return bands;
}

function drawLegend(counts) {
  return KINDS.filter((kind) => counts[kind]).map((kind) => h('span.key', h(`i.cell.${kind}`), `${counts[kind]} ${kind}`));
}

function drawMeshes(meshes) {
  return meshes.map(({role, description}) => h('span', h('strong', role), ` ${description}`));
}

// Returns an actor's coordinates in its role's device mesh, such as "pp 1 · dp 0 · tp 3".
function placeOf({role, rank}, meshes) {
  const axes = meshes.find((mesh) => mesh.role === role)?.axes ?? [];
  return axes.map(({name, size, stride}) => `${name} ${Math.floor(rank / stride) % size}`).join(' · ');
}

// Creates the grid. When a square is clicked, `choose` is called with its actor's label.
export function rankGrid(choose) {
  let actors = new Map();
  let squares = new Map();
  let laidOut;
  let meshes = [];
  const layouts = panel('div.meshes', drawMeshes);
  const legend = panel('div.legend', drawLegend);
  const bands = h('div.bands', {
    onpointermove: (event) => {
      const actor = actors.get(event.target.dataset.actor);
      if (!actor) return hideTip();
      showTip(event, labelOf(actor), placeOf(actor, meshes), `${actor.node} · pid ${actor.pid}`, `${actor.state} · ${actor.phase}`, actor.detail);
    },
    onpointerleave: hideTip,
    onclick: (event) => event.target.dataset.actor && choose(event.target.dataset.actor),
  });
  const element = h('section.card', heading('Ranks', legend), bands, layouts);

  function show(job, waits, allMeshes) {
    element.hidden = job.actors.length === 0;
    if (element.hidden) return;
    meshes = allMeshes.filter((mesh) => mesh.axes.length > 0);
    layouts.show(meshes.length > 0 ? meshes : null);
    actors = new Map(job.actors.map((actor) => [labelOf(actor), actor]));
    const layout = `${bands.clientWidth} ${job.actors.map((actor) => `${labelOf(actor)}@${actor.node}`)}`;
    if (layout !== laidOut) bands.replaceChildren(...layOut(job.actors, bands.clientWidth, squares = new Map()));
    laidOut = layout;

    // For a failed job, the grid shows which actors were waiting at the time of the error.
    const waited = new Set(job.error ? waits.flatMap((wait) => expandActors(wait.waiters)) : []);
    const slow = new Set(job.stragglers.map(({actor}) => labelOf(actor)));
    const counts = {};
    const blamed = new Set();
    for (const [label, actor] of actors) {
      let kind = actor.activity || actor.state.toLowerCase();
      if (kind !== 'failed' && waited.has(label)) kind = 'waiting';
      if (actor.activity && slow.has(label)) kind = 'slow';
      if (kind === 'failed' || kind === 'suspect') blamed.add(actor.node);
      squares.get(label).className = `cell ${kind}`;
      counts[kind] = (counts[kind] ?? 0) + 1;
    }
    for (const name of bands.querySelectorAll('.node-name')) name.classList.toggle('blamed', blamed.has(name.dataset.node));
    legend.show(counts);
  }
  return {element, show};
}

// This module chooses the page from the URL's fragment, and refreshes the page once a second.

import {Refusal, hasKey, signIn} from './api.js';
import {clusterPage} from './cluster.js';
import {h, hideTip} from './dom.js';
import {jobPage} from './job.js';
import {runPage, runsPage} from './runs.js';

const REFRESH_MS = 1000;
const root = document.documentElement;
const byId = (id) => document.getElementById(id);
let current;

function signInForm() {
  const field = h('input', {type: 'password', 'aria-label': 'Token or view key', autocomplete: 'off'});
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(field.value);
    open();
  };
  return h('form.card.sign-in', {onsubmit},
    h('h1', 'Sign in'),
    h('p', 'Open the link that ', h('code', 'rankherd dashboard'), ' prints, or paste the token.'),
    field,
    hasKey() && h('p.refused', 'The server refused that key.'),
    h('button', 'Open'));
}

function showLink(state, text) {
  byId('link').className = state;
  byId('link').textContent = text;
}

async function refresh(page) {
  try {
    if (!document.hidden) await page.refresh();
    if (page !== current) return;
    showLink('live', 'live');
  } catch (error) {
    if (page !== current) return;
    if (error instanceof Refusal && [401, 404].includes(error.status)) {
      showLink('', '');
      byId('page').replaceChildren(error.status === 401 ? signInForm() : h('p.card.empty', error.message));
      return;
    }
    console.warn(error);
    showLink('stale', `no answer from the ${root.dataset.home === 'runs' ? 'server' : 'controller'}`);
  }
  setTimeout(() => page === current && refresh(page), REFRESH_MS);
}

function open() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (address.has('key')) {
    // The key is removed from the URL, so that it appears neither in the history nor in
    // screenshots.
    signIn(address.get('key'));
    address.delete('key');
    history.replaceState(null, '', `#${address}`);
  }
  const [job, run, hasCluster] = [address.get('job'), address.get('run'), root.dataset.home === 'cluster'];
  const showsRuns = !job && (Boolean(run) || address.has('runs') || !hasCluster);
  current?.close?.();
  current = job ? jobPage(job) : run ? runPage(run) : showsRuns ? runsPage() : clusterPage();
  hideTip();
  const runs = h('a', {href: '#runs'}, 'runs');
  byId('crumb').replaceChildren(
    hasCluster ? h('a', {href: '#'}, 'cluster') : runs,
    ...[hasCluster && showsRuns && runs, job || run].filter(Boolean).map((part) => h('span', part)));
  byId('page').replaceChildren(current.element);
  refresh(current);
}

root.dataset.theme = localStorage.getItem('rankherd-theme') ?? '';
byId('theme').addEventListener('click', () => {
  const isDark = root.dataset.theme ? root.dataset.theme === 'dark' : matchMedia('(prefers-color-scheme: dark)').matches;
  localStorage.setItem('rankherd-theme', root.dataset.theme = isDark ? 'light' : 'dark');
  current.redraw?.();
});
addEventListener('hashchange', open);
open();

// Fetches the state every second. Shows the producer or consumer that the URL's fragment names, or else the worst one.

import { h, show, ago, bytes, count, percent, plural, time } from './dom.js';
import { map } from './map.js';
import { charts } from './charts.js';
import { waterfall, slowest } from './phases.js';

const $ = id => document.getElementById(id);
const sleep = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));
const endsOf = stream => [...stream.consumers, stream.producer, ...stream.gone].filter(Boolean);

let state = { streams: [] };
let chosen = {};
let pointer = null;

function choose() {
  const [name, id] = location.hash.slice(1).split('/');
  const live = state.streams.filter(s => s.producer);
  const stream = state.streams.find(s => s.stream === name)
    ?? live.find(s => s.bottleneck.trouble && !chosen.stream?.bottleneck.trouble)
    ?? state.streams.find(s => s.stream === chosen.stream?.stream)
    ?? live[0] ?? state.streams[0];
  if (!stream) return {};
  // Without a choice by the user, switch only to an end that is in trouble. Otherwise the page would flicker between
  // equals.
  const before = stream.consumers.find(end => end.id === chosen.end?.id);
  const kept = before && (before.bottleneck.trouble || !stream.bottleneck.trouble) ? before.id : stream.worst;
  const ends = endsOf(stream);
  return { stream, end: ends.find(end => end.id === id) ?? ends.find(end => end.id === kept) ?? ends[0] };
}

function verdict({ stream, end }) {
  const finding = end?.silent_seconds ? { sentence: `This ${end.role} last answered ${ago(end.silent_seconds)}.` }
    : (stream.worst && end?.bottleneck) || stream.bottleneck;
  const facts = !end ? [] : [
    end.path && `${end.path.link}, ${end.path.producer} to ${end.path.consumer}`,
    end.path?.producer_nic && `${end.path.producer_nic} to ${end.path.consumer_nic}`,
    end.age_us && `${time(end.age_us.p50)} old at the sink`,
    end.slots > 0 && `${end.slots_used} of ${end.slots} slots in use`,
    end.rate.starved >= 0.005 && `no free slot ${percent(end.rate.starved)} of the time`,
    `${count(end.frames)} frames so far`,
    end.reconnects > 0 && plural(end.reconnects, 'reconnect'),
    end.path_changes > 0 && plural(end.path_changes, 'path change'),
    end.spans_lost > 0 && `${count(end.spans_lost)} spans lost`,
  ];
  return h('div.card.verdict', { class: finding.trouble ? 'trouble' : finding.phase ? 'fine' : '' },
    h('p.where', h('b', stream.stream), end && `${end.role === 'producer' ? ' from' : ' to'} ${end.process.host}/${end.process.pid}`),
    h('p.sentence', finding.sentence.replace(/(?<=\d) (?=[µm]?s\b)/g, '\u00a0')),
    h('p.facts', { title: end?.path?.why }, facts.filter(Boolean).map(fact => h('span', fact))));
}

function draw() {
  const { streams } = state;
  const troubled = streams.filter(s => s.bottleneck.trouble).length;
  const silent = streams.filter(s => !s.producer && !s.consumers.length).length;
  const consumers = streams.flatMap(s => s.consumers);
  document.title = troubled ? `(${troubled}) Penstock` : 'Penstock';
  show($('problem'), state.problem);
  show($('totals'),
    h('span', plural(streams.length, 'stream')), h('span', plural(consumers.length, 'consumer')),
    h('span', `${bytes(consumers.reduce((sum, end) => sum + end.rate.bytes, 0))}/s delivered`),
    silent > 0 && h('span.badge.off', `${silent} gone`),
    troubled > 0 && h('span.badge.trouble', `${troubled} in trouble`),
    consumers.length > 0 && !troubled && !silent && !state.problem && h('span.badge.fine', 'all keeping up'));
  chosen = choose();
  $('empty').hidden = streams.length > 0;
  $('map').hidden = $('detail').hidden = !streams.length;
  if (!chosen.stream) return;
  show($('map'), map(streams, chosen));
  show($('verdict'), verdict(chosen));
  const end = chosen.end ?? { rate: { frames: 0, bytes: 0, dropped: 0 } };
  show($('charts'), charts(end, pointer));
  show($('waterfall'), waterfall(chosen.stream, end));
  show($('slowest'), slowest(end, state.traces));
}

async function refresh() {
  const asked = chosen.end?.id ?? '';
  try {
    const response = await fetch(`api/state?end=${asked}`);
    state = await response.json();
  } catch {
    state.problem = 'penstock watch does not answer, so these figures are out of date.';
    return draw();
  }
  draw();
  if (!asked && chosen.end) await refresh(); // for its whole history
}

// The server ends a preview three seconds after the last request, so a hidden page costs nothing.
async function preview() {
  const on = () => $('toggle').getAttribute('aria-pressed') === 'true';
  const name = chosen.stream?.stream;
  let blank = 'A few frames a second, on request. The stream never waits for them.', caption = '', picture;
  if (on() && name && !document.hidden) {
    const response = await fetch(`api/preview?stream=${name}`).catch(() => null);
    if (response?.status === 200) [picture, caption] = [await response.blob(), response.headers.get('Penstock-Caption')];
    else if (response?.status === 204) blank = response.headers.get('Penstock-Caption') + '…';
    else blank = await response?.text() ?? 'penstock watch does not answer.';
  }
  const image = $('picture'), old = image.src;
  if (picture) {
    image.src = URL.createObjectURL(picture);
    await image.decode().catch(() => {});
    URL.revokeObjectURL(old);
  }
  [image.hidden, $('blank').hidden] = [!picture, !!picture];
  show($('blank'), blank);
  show($('caption'), caption);
}

async function repeat(f, milliseconds) {
  for (;;) await Promise.all([f().catch(console.error), sleep(milliseconds)]);
}

$('toggle').addEventListener('click', ({ target }) => {
  const on = target.getAttribute('aria-pressed') !== 'true';
  target.setAttribute('aria-pressed', on);
  target.textContent = on ? 'Hide' : 'Show';
});
for (const event of ['pointermove', 'pointerleave']) {
  $('charts').addEventListener(event, ({ target, clientX }) => {
    const box = target.closest('.plot')?.getBoundingClientRect();
    pointer = box ? (clientX - box.left) / box.width : null;
    if (chosen.end) show($('charts'), charts(chosen.end, pointer));
  });
}
addEventListener('hashchange', () => {
  chosen = choose();
  refresh();
});
repeat(refresh, 1000);
repeat(preview, 200);
